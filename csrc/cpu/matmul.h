// The register-blocked products behind Dense and attention. They read words: see factors.h.
#pragma once

#include "cpu/factors.h"

namespace msf::cpu {

// Height x Width sums, Width vectors of b and one broadcast of a fill the register file.
constexpr int kHeight = 6, kWidth = kRegisters == 32 ? 4 : 2;
constexpr int kPanelWidth = kWidth * kLanes;

// Read one word at a time and broadcast, so any strides do, and transposing is free. Its slivers
// of kHeight rows start `step` apart.
struct Scalars {
  const float* data = nullptr;
  int64_t row = 0, col = 0, step = kHeight * row;
  bool is_streamed = false;  // Whether the product is so short that it would wait for memory.

  Scalars transposed() const { return {data, col, row}; }
};

// Row-major, with rows padded to whole vectors.
template <class Float>
struct Rows {
  Float* data;
  int64_t pitch;
};

// The same in panels of kPanelWidth columns, which start `step` apart. By default they are side by
// side.
struct Panels {
  const float* data;
  int64_t pitch, step = kPanelWidth;
};

enum class Into { kOverwrite, kAdd };

struct Sums {
  Into into;
  float* data;
  int64_t pitch;
  float scale = 1;  // Of what this product contributes.
};

// c[m][vectors] = or += a[m][words] * b[words][vectors]
void matmul(Factors factors, Sums c, Scalars a, Panels b, int64_t m, int64_t vectors,
            int64_t words);

// c[i][j] += few[i] . many[j], over `vectors` vectors of float32. With `rounds`, `many` is rounded
// to bfloat16 as it is read.
constexpr int kDotRows = 4;  // Of `many`, at a time.
void dots(bool rounds, Rows<float> c, Rows<const float> few, Rows<const float> many,
          int64_t few_rows, int64_t many_rows, int64_t vectors);

}  // namespace msf::cpu
