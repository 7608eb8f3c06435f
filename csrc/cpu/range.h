// A run of indices, as tasks and tiles own them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace msf::cpu {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// The nth piece of [0, total).
inline Range piece(int64_t n, int64_t size, int64_t total) {
  return {n * size, std::min(size, total - n * size)};
}

// Calls body(piece) for each piece of a range in turn.
template <class Body>
void for_each_piece(Range range, int64_t size, Body body) {
  for (int64_t at = range.first; at < range.end(); at += size) {
    body(Range{at, std::min(size, range.end() - at)});
  }
}

}  // namespace msf::cpu
