// How work is dealt to cores. Plain host C++.
#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

#include "ascend/arguments.h"
#include "core/span.h"

namespace msf::ascend {

// 24 on the 910B1 and B2, 20 on the B3 and B4. Each has two vector cores beside it.
int cube_cores();

// No core is left without work, and none has more than one unit above another.
inline MsfSplit split(int64_t count, int64_t most_cores) {
  const int64_t cores = std::min(count, most_cores);
  return {count, cores, cores ? count / cores : 0};
}

inline int64_t tile_count(int64_t numel) { return ceil_div<int64_t>(numel, kTile); }

// Numbers the tiles of a list, and cuts it into launches. Those without a tile are left out.
inline std::vector<MsfBatch> batches(const std::vector<MsfListed>& tensors, int64_t most_cores) {
  std::vector<MsfBatch> result;
  for (int64_t next = 0, tile = 0, count = tensors.size(); next < count;) {
    MsfBatch batch{{}, 0, next, {}};
    for (; next < count && batch.count < int64_t(std::size(batch.tensors)); ++next) {
      MsfListed& listed = batch.tensors[batch.count++] = tensors[next];
      listed.first_tile = tile;
      tile += tile_count(listed.numel);
    }
    batch.tiles = split(tile - batch.tensors[0].first_tile, most_cores);
    if (batch.tiles.count > 0) result.push_back(batch);
  }
  return result;
}

}  // namespace msf::ascend
