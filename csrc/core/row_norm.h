// What LayerNorm and RMSNorm share. For each row, with d = x - mean(x) or, uncentered, d = x:
//
//   y = d * rstd * weight + bias,  rstd = 1 / sqrt(mean(d * d) + eps)
//
// A backward kernel recomputes rstd: it has the row at hand anyway. A problem that derives from one
// of these says in `kIsCentered` which d it means. Only a centered one has a bias, and only an
// uncentered one returns rstd.
#pragma once

#include "core/arguments.h"
#include "core/column_sums.h"

namespace msf {

// With a residual, sum = x + residual is normalised, and returned too.
struct RowNorm {
  int64_t rows, cols;
  Span x, residual{}, weight{}, bias{}, y, sum{};
  const float* eps;
  float* rstd = nullptr;
};

// `dsum`, the gradient of a residual sum, is added to dx.
struct RowNormGrad {
  int64_t rows, cols;
  Span x, dy, dsum, weight{}, dx, dweight, dbias{};
  const float* eps;
  const float* drstd = nullptr;
  Tensor scratch;
};

}  // namespace msf
