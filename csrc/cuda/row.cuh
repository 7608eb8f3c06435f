// A block's view of one row of a matrix. Each thread owns some packs of it, numbered by `slot`.
#pragma once

#include "cuda/pack.cuh"

namespace msf::cuda {

constexpr int kRowThreads = 512;  // At most.
constexpr int kValuesPerThread = 16;

// An aligned row of up to 8,192 values, read once into registers.
template <class T, int N>
class HeldRow {
 public:
  using Element = T;
  using Sums = HeldRow<float, N>;
  static constexpr int kWidth = N;
  static constexpr bool kIsHeld = true;

  template <class Body>
  static MSF_DEVICE void for_each(int64_t cols, Body body) {
    unrolled<kSlots>([&](int slot) {
      const int col = (slot * blockDim.x + threadIdx.x) * N;
      if (col < static_cast<int>(cols)) body(slot, col);
    });
  }

  // Nothing is converted here, so that all the loads are in flight together.
  MSF_DEVICE void read(T* row, int64_t cols) {
    for_each(cols, [&](int slot, int col) { packs_[slot] = words_at(row + col); });
  }
  MSF_DEVICE Floats<N> get(int slot, int64_t) const {
    return widen(same_bits<Pack<T, N>>(packs_[slot]));
  }

  // Values are set for a `row` in memory, where they are certain to be after flush().
  MSF_DEVICE void clear(T*, int64_t) { *this = {}; }
  MSF_DEVICE void set(T*, int slot, int64_t, const Floats<N> x) {
    packs_[slot] = same_bits<Words>(narrow<T>(x));
  }
  MSF_DEVICE void flush(T* row, int64_t cols) {
    for_each(cols, [&](int slot, int col) { words_at(row + col) = packs_[slot]; });
  }

 private:
  // nvcc takes a pack of 16-bit values apart as soon as it is loaded, and so waits for the load.
  using Words = Pack<uint32_t, sizeof(Pack<T, N>) / 4>;
  static MSF_DEVICE Words& words_at(T* address) { return *reinterpret_cast<Words*>(address); }

  static constexpr int kSlots = kValuesPerThread / N;
  Words packs_[kSlots] = {};
};

// A row of any width, which stays in memory and is read again at each pass.
template <class T, int N>
class StreamedRow {
 public:
  using Element = T;
  using Sums = StreamedRow<float, N>;
  static constexpr int kWidth = N;
  static constexpr bool kIsHeld = false;

  template <class Body>
  static MSF_DEVICE void for_each(int64_t cols, Body body) {
    for (int64_t col = threadIdx.x * N; col < cols; col += blockDim.x * N) body(0, col);
  }

  MSF_DEVICE void read(T* row, int64_t) { row_ = row; }
  MSF_DEVICE Floats<N> get(int, int64_t col) const { return widen(pack_at<N>(row_ + col)); }

  MSF_DEVICE void clear(T* row, int64_t cols) {
    row_ = row;
    for_each(cols, [&](int, int64_t col) { pack_at<N>(row + col) = {}; });
  }
  MSF_DEVICE void set(T* row, int, int64_t col, const Floats<N> x) {
    pack_at<N>(row + col) = narrow<T>(x);
  }
  MSF_DEVICE void flush(T* row, int64_t) { row_ = row; }

 private:
  T* row_ = nullptr;
};

// Calls body(Exactly<Row>, threads) with the kind of row and the block that suit the width.
template <class Body>
void with_row(DType dtype, int64_t cols, bool is_aligned, Body body) {
  const int threads = whole_warps(ceil_div<int64_t>(cols, kValuesPerThread), kRowThreads);
  with_packing(dtype, cols, is_aligned, [&](auto packing) {
    using P = decltype(packing);
    if constexpr (P::kWidth > 1) {
      using Held = HeldRow<typename P::Element, P::kWidth>;
      if (cols <= kRowThreads * kValuesPerThread) return body(Exactly<Held>{}, threads);
    }
    body(Exactly<StreamedRow<typename P::Element, P::kWidth>>{}, threads);
  });
}

}  // namespace msf::cuda
