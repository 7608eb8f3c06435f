// How work is dealt to cores. Plain host C++.
#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

#include "ascend/arguments.h"
#include "core/multi_tensor.h"

namespace msf::ascend {

// 24 on the 910B1 and B2, 20 on the B3 and B4. Each has two vector cores beside it.
int cube_cores();

// No core is left without work, and none has more than one unit above another.
inline MsfSplit split(int64_t count, int64_t most_cores) {
  const int64_t cores = std::min(count, most_cores);
  return {count, cores, cores ? count / cores : 0};
}

inline int64_t tile_count(int64_t numel) { return ceil_div<int64_t>(numel, kTile); }

inline uint64_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline MsfSpan of(Span span) {
  return {span ? address(span.data) : 0, static_cast<int64_t>(span.dtype)};
}

// Numbers the tiles of a list, and cuts it into launches. Those without a tile are left out.
struct Batches : std::vector<MsfBatch> {
  int64_t tiles = 0;

  template <int N>
  explicit Batches(const Entries<N>& entries, int64_t most_cores = 2 * cube_cores()) {
    for (int64_t next = 0, count = entries.size(); next < count;) {
      MsfBatch batch{{}, {}, N, 0, next, {}};
      const int64_t capacity = std::min(std::size(batch.extents), std::size(batch.spans) / N);
      for (; next < count && batch.count < capacity; ++next, ++batch.count) {
        for (int i = 0; i < N; ++i) batch.spans[batch.count * N + i] = of(entries[next].spans[i]);
        batch.extents[batch.count] = {entries[next].numel, tiles};
        tiles += tile_count(entries[next].numel);
      }
      batch.tiles = split(tiles - batch.extents[0].first_tile, most_cores);
      if (batch.tiles.count > 0) push_back(batch);
    }
  }
};

}  // namespace msf::ascend
