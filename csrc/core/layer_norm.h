// LayerNorm(x, weight?, bias?, eps) -> y
// ResidualLayerNorm(x, residual, weight?, bias?, eps) -> y, sum
// LayerNormGrad(x, dy, dsum?, weight?, eps) -> dx, dweight, dbias, workspace
//
// All normalise the last axis. The backward kernel recomputes each row's mean and variance: it has
// the row at hand anyway, and the forward op stays free of extra outputs.
#pragma once

#include "core/tensor.h"

namespace msf {

struct LayerNorm {
  int64_t rows, cols;
  Span x, residual{}, weight, bias, y, sum{};
  const float* eps;

  LayerNorm(const Args& args, bool with_residual) {
    require_count(args, with_residual ? 7 : 5);
    const Tensor &input = args[0], *rest = &args[with_residual ? 2 : 1];
    rows = input.rows();
    cols = input.cols();
    x = floats(input, "input");
    weight = optional_floats(rest[0], cols, "weight");
    bias = optional_floats(rest[1], cols, "bias");
    eps = number(rest[2], "eps");
    y = like(rest[3], input, "output");
    if (with_residual) {
      residual = like(args[1], input, "residual");
      sum = like(rest[4], input, "output");
    }
  }
};

struct LayerNormGrad {
  int64_t rows, cols;
  Span x, dy, dsum, weight, dx;
  float *dweight, *dbias;
  const float* eps;
  Tensor scratch;

  explicit LayerNormGrad(const Args& args) {
    require_count(args, 9);
    const Tensor& input = args[0];
    rows = input.rows();
    cols = input.cols();
    x = floats(input, "input");
    dy = like(args[1], input, "the output's gradient");
    dsum = args[2].present() ? like(args[2], input, "the sum's gradient") : Span{};
    weight = optional_floats(args[3], cols, "weight");
    eps = number(args[4], "eps");
    dx = like(args[5], input, "output");
    dweight = float32s(args[6], cols, "output");
    dbias = float32s(args[7], cols, "output");
    scratch = args[8];
  }
};

}  // namespace msf
