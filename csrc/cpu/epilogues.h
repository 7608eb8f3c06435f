// What becomes of a product's sums. `width` is the distance between the rows of the result.
#pragma once

#include "cpu/gemm.h"

namespace msf::cpu {

// Calls put(place in the result, sum + bias, lanes) for each vector of a finished block.
template <class Put>
Epilogue epilogue(int64_t width, Span bias, Put put) {
  return [=](Range rows, Range cols, Rows<const float> sums) {
    static thread_local Buffer buffer;
    const float* biases = buffer.widened(bias ? bias + cols.first : bias, cols.count, 0);
    const Put local = put;  // Out of reach of the stores, so it stays in registers.
    for (int64_t i = 0; i < rows.count; ++i) {
      const int64_t start = (rows.first + i) * width + cols.first;
      const float* row = sums.data + i * sums.pitch;
      for_each_vector(cols.count, [&](int64_t j, auto count) {
        local(start + j, load(row + j) + load(biases + j), count);
      });
    }
  };
}

// A block's rows lie pages apart, where the hardware does not foresee the next.
template <class T, class Count>
MSF_INLINE void store_in_rows(T* to, int64_t width, Vec v, Count count) {
  prefetch(to, 4 * width * sizeof(T));
  store(to, v, count);
}

inline Epilogue storing(Span result, int64_t width, Span bias = {}) {
  Epilogue chosen;
  with_floats(result, [&](auto* to) {
    chosen = epilogue(width, bias, [=](int64_t at, Vec v, auto count) {
      store_in_rows(to + at, width, v, count);
    });
  });
  return chosen;
}

inline Epilogue adding(float* to, int64_t width) {
  return epilogue(width, {}, [=](int64_t at, Vec v, auto count) {
    store_in_rows(to + at, width, load(to + at, count) + v, count);
  });
}

}  // namespace msf::cpu
