// Memory for the results of direct calls. malloc would hand a large block back to the system, and
// the next step would take a page fault for every page of it. Only used under the GIL.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <stdexcept>
#include <string>

namespace msf {

class Block {
 public:
  explicit Block(size_t bytes) : memory_(pool().take(size_class(bytes))) {}
  ~Block() { pool().give_back(memory_); }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  void* data() const { return memory_.data; }
  size_t size() const { return memory_.size; }

 private:
  static constexpr size_t kCacheLine = 64, kHugePage = 2 << 20, kWorthKeeping = 64 << 10;

  struct Memory {
    void* data;
    size_t size;
  };

  // Keeps idle at most as much as was ever in use at once.
  class Pool {
   public:
    Memory take(size_t size) {
      if (size < kWorthKeeping) return fresh(size);
      // The latest, which may still be in a cache.
      const auto found =
          std::find_if(idle_.begin(), idle_.end(), [&](Memory m) { return m.size == size; });
      const Memory memory = found == idle_.end() ? fresh(size) : *found;
      if (found != idle_.end()) idle_.erase(found), idle_bytes_ -= size;
      most_in_use_ = std::max(most_in_use_, in_use_ += size);
      return memory;
    }

    void give_back(Memory memory) {
      if (memory.size < kWorthKeeping) return std::free(memory.data);
      in_use_ -= memory.size;
      idle_.push_front(memory);
      for (idle_bytes_ += memory.size; idle_bytes_ > most_in_use_; idle_.pop_back()) {
        idle_bytes_ -= idle_.back().size;
        std::free(idle_.back().data);
      }
    }

   private:
    static Memory fresh(size_t size) {
      void* data;
      const bool is_huge = size >= kHugePage;
      if (posix_memalign(&data, is_huge ? kHugePage : kCacheLine, size)) {
        // A RuntimeError, as MindSpore raises for the results of its own ops.
        throw std::runtime_error("out of memory for a result of " + std::to_string(size) +
                                 " bytes");
      }
      if (is_huge) madvise(data, size, MADV_HUGEPAGE);
      return {data, size};
    }

    std::deque<Memory> idle_;
    size_t idle_bytes_ = 0, in_use_ = 0, most_in_use_ = 0;
  };

  // Never destroyed: a Tensor may outlive this library's statics.
  static Pool& pool() {
    static Pool* const one = new Pool;
    return *one;
  }

  // At most an eighth more, so that sequences of similar lengths share blocks.
  static size_t size_class(size_t bytes) {
    size_t step = kCacheLine;
    while (step <= bytes / 16) step *= 2;
    return std::max<size_t>((bytes + step - 1) / step, 1) * step;
  }

  Memory memory_;
};

}  // namespace msf
