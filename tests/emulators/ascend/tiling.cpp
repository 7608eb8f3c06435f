// Prints how a list is dealt: `ascend_tiling <vector cores> <numel>...`. One line for each launch:
// its first tensor, tensor count, first tile, tile count, cores, and the tiles that each core gets.
#include "ascend/tiling.h"

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  msf::Entries<5> entries;
  for (int i = 2; i < argc; ++i) entries.push_back({{}, std::stoll(argv[i])});
  for (const MsfBatch& b : msf::ascend::Batches(entries, std::stoi(argv[1]))) {
    std::cout << b.first_tensor << ' ' << b.count << ' ' << b.extents[0].first_tile << ' '
              << b.tiles.count << ' ' << b.tiles.cores << ' ' << b.tiles.each << '\n';
  }
}
