// An op's result. A large one goes past the caches, which spares reading the lines it overwrites.
#pragma once

#include "cpu/memory.h"

namespace msf::cpu {

template <class T>
class Output {
 public:
  // Every store must start a whole number of vectors into a row.
  Output(T* data, int64_t rows, int64_t cols) : data_(data) {
    const uintptr_t starts = reinterpret_cast<uintptr_t>(data) | (rows > 1) * cols * sizeof(T);
    streams_ = starts % kPiece == 0 && rows * cols * sizeof(T) >= kLarge;
  }

  MSF_INLINE Output operator+(int64_t elements) const {
    Output moved = *this;
    moved.data_ += elements;
    return moved;
  }

  MSF_INLINE void put(int64_t i, Vec v, int count) const { store(data_ + i, v, count); }

  MSF_INLINE void put(int64_t i, Vec v, Full) const {
#ifdef __x86_64__
    if (kLanes * sizeof(T) >= kPiece && streams_) {
      const auto stored = Codec<T>::encode(v);
#pragma GCC unroll 4
      for (size_t at = 0; at + kPiece <= sizeof stored; at += kPiece) {
        __m128i piece;
        std::memcpy(&piece, reinterpret_cast<const char*>(&stored) + at, kPiece);
        _mm_stream_si128(reinterpret_cast<__m128i*>(data_ + i) + at / kPiece, piece);
      }
      return;
    }
#endif
    store(data_ + i, v);
  }

 private:
  // Little of such a result is still cached for the next op. The reported size of the last cache is
  // no guide: it may be that of all chiplets together.
  static constexpr size_t kLarge = 8 << 20;
  static constexpr size_t kPiece = 16;  // MindSpore aligns its tensors no further.
  T* data_;
  bool streams_;
};

}  // namespace msf::cpu
