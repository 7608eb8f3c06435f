// y = x * rstd * weight, for rstd = 1 / sqrt(mean(x * x) + eps) over the axes that the weight has.
#pragma once

#include "core/row_norm.h"

namespace msf {

// The shape of x as a matrix, whose rows are its last `axes` axes.
inline Shape as_matrix(const Shape& x, size_t axes) {
  if (!is_known(x) || axes > x.size()) return {-1, -1};
  return {product(x.data(), x.size() - axes), product(x.data() + x.size() - axes, axes)};
}

// The same for the axes of `weight`, which x must end in.
inline Shape as_matrix(const Tensor& x, const Tensor& weight) {
  const int leading = x.rank - weight.rank;
  require(leading >= 0 && std::equal(weight.dims, weight.dims + weight.rank, x.dims + leading),
          weight.name, "has the wrong shape");
  return as_matrix(Shape(x.dims, x.dims + x.rank), weight.rank);
}

struct UncenteredNorm : RowNorm {
  static constexpr bool kIsCentered = false;
};

struct RmsNorm : UncenteredNorm {
  explicit RmsNorm(Arguments& args) {
    const Tensor& input = args.next("x");
    x = input.floats();
    const Tensor& gamma = args.next("gamma");
    weight = gamma.floats();
    const Shape matrix = as_matrix(input, gamma);
    rows = matrix[0], cols = matrix[1];
    eps = args.next("epsilon").number();
    y = args.next("y").like(input);
    rstd = args.next("rstd").float32s(rows);
  }

  // rstd keeps the normalised axes, with a size of 1.
  static Shapes output_shapes(InputShapes in) {
    const Shape input = in.next(), gamma = in.next(), any_rank{-2};
    if (input == any_rank || gamma == any_rank) return {input, any_rank};
    Shape per_row = input;
    std::fill_n(per_row.rbegin(), std::min(gamma.size(), input.size()), 1);
    return {input, per_row};
  }
};

// Over the last axis.
struct ResidualRmsNorm : UncenteredNorm {
  explicit ResidualRmsNorm(Arguments& args) {
    const Tensor& input = args.next("input");
    rows = input.rows();
    cols = input.cols();
    x = input.floats();
    residual = args.next("residual").like(input);
    weight = args.next("weight").optional_floats(cols);
    eps = args.next("eps").number();
    y = args.next("y").like(input);
    sum = args.next("sum").like(input);
  }

  static Shapes output_shapes(InputShapes in) { return Shapes(2, in.next()); }
};

struct RmsNormGrad : RowNormGrad {
  static constexpr bool kIsCentered = false;

  explicit RmsNormGrad(Arguments& args, bool is_weighted = true) {
    const Tensor& input = args.next("input");
    x = input.floats();
    dy = args.next("dy").like(input);
    Shape matrix{input.rows(), input.cols()};
    if (is_weighted) {
      const Tensor& gamma = args.next("weight");
      weight = gamma.floats();
      matrix = as_matrix(input, gamma);
    }
    rows = matrix[0], cols = matrix[1];
    dsum = args.next("dsum").optional_like(input);
    if (is_weighted) {
      const Tensor& per_row = args.next("drstd");
      if (per_row.present()) drstd = per_row.float32s(rows);
    }
    eps = args.next("eps").number();
    dx = args.next("dx").like(input);
    dweight = args.next("dweight").floats(cols);
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) {
    const Shape input = in.next();
    in.skip({"dy"});
    const Shape gamma = in.next();
    if (!is_known(gamma)) return {input, gamma, {-1}};
    return {input, gamma, column_sums_workspace_shape(as_matrix(input, gamma.size()), /*sums=*/1)};
  }
};

// Over the last axis, without a weight to give dweight its shape and dtype.
struct BareRmsNormGrad : RmsNormGrad {
  explicit BareRmsNormGrad(Arguments& args) : RmsNormGrad(args, /*is_weighted=*/false) {}

  static Shapes output_shapes(InputShapes in) {
    const Shape input = in.next();
    return {input, {last_dim(input)}, column_sums_workspace_shape(input, /*sums=*/1)};
  }
};

namespace backend {
void run(const UncenteredNorm& problem, void* stream);
void run(const RmsNormGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
