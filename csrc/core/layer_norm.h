// y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, over the last axis.
#pragma once

#include "core/row_norm.h"

namespace msf {

struct LayerNorm : RowNorm {
  static constexpr bool kIsCentered = true;

  explicit LayerNorm(Arguments& args, bool with_residual = false) {
    const Tensor& input = args.next("input");
    rows = input.rows();
    cols = input.cols();
    x = input.floats();
    if (with_residual) residual = args.next("residual").like(input);
    weight = args.next("weight").optional_floats(cols);
    bias = args.next("bias").optional_floats(cols);
    eps = args.next("eps").number();
    y = args.next("y").like(input);
    if (with_residual) sum = args.next("sum").like(input);
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

struct ResidualLayerNorm : LayerNorm {
  explicit ResidualLayerNorm(Arguments& args) : LayerNorm(args, /*with_residual=*/true) {}

  static Shapes output_shapes(InputShapes in) { return Shapes(2, in.next()); }
};

struct LayerNormGrad : RowNormGrad {
  static constexpr bool kIsCentered = true;

  explicit LayerNormGrad(Arguments& args, bool is_affine = false) {
    const Tensor& input = args.next("input");
    rows = input.rows();
    cols = input.cols();
    x = input.floats();
    dy = args.next("dy").like(input);
    if (is_affine) {
      weight = args.next("weight").floats(cols);
      args.next("bias").floats(cols);
    }
    dsum = args.next("dsum").optional_like(input);
    if (!is_affine) weight = args.next("weight").optional_floats(cols);
    eps = args.next("eps").number();
    dx = args.next("dx").like(input);
    dweight = args.next("dweight").floats(cols);
    dbias = args.next("dbias").floats(cols);
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) {
    const Shape input = in.next(), row{last_dim(input)};
    return {input, row, row, column_sums_workspace_shape(input, /*sums=*/2)};
  }
};

// Takes both parameters, and before any None, so that MindSpore can give their gradients their
// dtypes. Its GPU plugin could not cast them to bfloat16.
struct AffineLayerNormGrad : LayerNormGrad {
  explicit AffineLayerNormGrad(Arguments& args) : LayerNormGrad(args, /*is_affine=*/true) {}
};

namespace backend {
void run(const LayerNorm& problem, void* stream);
void run(const LayerNormGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
