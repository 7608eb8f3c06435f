// The register-blocked matrix product behind attention's tiles.
#pragma once

#include <cstdint>

namespace msf::cpu {

// Read one element at a time and broadcast, so any strides do, and transposing is free.
struct Scalars {
  const float* data;
  int64_t row, col;

  Scalars transposed() const { return {data, col, row}; }
};

// Row-major, with rows padded to whole vectors.
template <class Float>
struct Rows {
  Float* data;
  int64_t pitch;
};

enum class Into { kOverwrite, kAdd };

// c[m][vectors] = or += a[m][depth] * b[depth][vectors]
void matmul(Into into, Rows<float> c, Scalars a, Rows<const float> b, int64_t m, int64_t vectors,
            int64_t depth);

}  // namespace msf::cpu
