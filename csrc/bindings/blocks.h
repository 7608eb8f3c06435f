// Memory for the results of direct calls. malloc would hand a large block back to the system, and
// the next step would take a page fault for every page of it. Only used under the GIL.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <stdexcept>
#include <string>

namespace msf {

constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

inline char* allocate(size_t size, size_t alignment) {
  void* data;
  if (posix_memalign(&data, alignment, size)) {
    // A RuntimeError, as MindSpore raises for the results of its own ops.
    throw std::runtime_error("out of memory for a result of " + std::to_string(size) + " bytes");
  }
  return static_cast<char*>(data);
}

// Hands out the lowest gap that fits, and joins neighbouring gaps. So gradients take the place of
// the activations that backward frees, whatever their sizes.
class Region {
 public:
  explicit Region(size_t size) : start_(allocate(size, kHugePage)), size_(size) {
    madvise(start_, size, MADV_HUGEPAGE);
    gaps_[start_] = size;
  }
  ~Region() { std::free(start_); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  bool holds(const char* data) const { return start_ <= data && data < start_ + size_; }
  bool is_idle() const { return !gaps_.empty() && gaps_.begin()->second == size_; }

  char* take(size_t size) {
    const auto gap =
        std::find_if(gaps_.begin(), gaps_.end(), [&](auto& g) { return g.second >= size; });
    if (gap == gaps_.end()) return nullptr;
    const auto [data, room] = *gap;
    if (room > size) gaps_[data + size] = room - size;
    gaps_.erase(gap);
    return data;
  }

  void give_back(char* data, size_t size) {
    auto next = gaps_.lower_bound(data);
    if (next != gaps_.end() && next->first == data + size) {
      size += next->second;
      next = gaps_.erase(next);
    }
    const auto previous = next == gaps_.begin() ? gaps_.end() : std::prev(next);
    const bool follows = previous != gaps_.end() && previous->first + previous->second == data;
    gaps_[follows ? previous->first : data] += size;
  }

 private:
  char* const start_;
  const size_t size_;
  std::map<char*, size_t> gaps_;
};

class Pool {
 public:
  char* take(size_t size) {
    if (size < kWorthKeeping) return allocate(size, kCacheLine);
    for (Region& region : regions_) {
      if (char* data = region.take(size)) return data;
    }
    regions_.remove_if([](const Region& region) { return region.is_idle(); });  // Too small.
    return regions_.emplace_back(std::max(size + size / 8, kLeastRegion)).take(size);
  }

  void give_back(char* data, size_t size) {
    if (size < kWorthKeeping) return std::free(data);
    const auto is_its = [&](const Region& region) { return region.holds(data); };
    std::find_if(regions_.begin(), regions_.end(), is_its)->give_back(data, size);
  }

 private:
  // Pages of a region that no result has touched take no memory.
  static constexpr size_t kWorthKeeping = 64 << 10, kLeastRegion = 256 << 20;

  std::list<Region> regions_;
};

class Block {
 public:
  explicit Block(size_t bytes)
      : size_((bytes / kCacheLine + 1) * kCacheLine), data_(pool().take(size_)) {}
  ~Block() { pool().give_back(data_, size_); }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  void* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  // Never destroyed: a Tensor may outlive this library's statics.
  static Pool& pool() {
    static Pool* const one = new Pool;
    return *one;
  }

  const size_t size_;
  char* const data_;
};

}  // namespace msf
