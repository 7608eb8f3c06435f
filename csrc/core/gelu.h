// Gelu(x, bias?, tanh) -> y
// GeluGrad(x, dy, tanh) -> dx
// BiasGeluGrad(x, dy, bias, tanh) -> dx, dbias, workspace
#pragma once

#include "core/tensor.h"

namespace msf {

struct Gelu {
  int64_t rows, cols;
  Span x, bias, y;
  const int64_t* use_tanh;

  explicit Gelu(const Args& args) {
    require_count(args, 4);
    rows = args[0].rows();
    cols = args[0].cols();
    x = floats(args[0], "input");
    bias = optional_floats(args[1], cols, "bias");
    use_tanh = integer(args[2], "approximate");
    y = like(args[3], args[0], "output");
  }
};

struct GeluGrad {
  int64_t rows, cols;
  Span x, dy, bias{}, dx;
  float* dbias = nullptr;
  const int64_t* use_tanh;
  Tensor scratch{};

  GeluGrad(const Args& args, bool with_bias) {
    require_count(args, with_bias ? 7 : 4);
    const Tensor &input = args[0], *rest = &args[with_bias ? 3 : 2];
    rows = input.rows();
    cols = input.cols();
    x = floats(input, "input");
    dy = like(args[1], input, "the output's gradient");
    use_tanh = integer(rest[0], "approximate");
    dx = like(rest[1], input, "output");
    if (with_bias) {
      bias = floats(args[2], cols, "bias");
      dbias = float32s(rest[2], cols, "output");
      scratch = rest[3];
    }
  }
};

}  // namespace msf
