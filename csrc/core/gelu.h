// y = gelu(x + bias), with the bias along the last axis. gelu_rule.h has the arithmetic.
#pragma once

#include "core/arguments.h"
#include "core/column_sums.h"

namespace msf {

struct Gelu {
  int64_t rows, cols;
  Span x, bias, y;
  const int64_t* use_tanh;

  explicit Gelu(Arguments& args) {
    const Tensor& input = args.next("input");
    rows = input.rows();
    cols = input.cols();
    x = input.floats();
    bias = args.next("bias").optional_floats(cols);
    use_tanh = args.next("use_tanh").integer();
    y = args.next("y").like(input);
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

struct GeluGrad {
  int64_t rows, cols;
  Span x, dy, bias{}, dx, dbias{};
  const int64_t* use_tanh;
  Tensor scratch{};

  explicit GeluGrad(Arguments& args, bool with_bias = false) {
    const Tensor& input = args.next("input");
    rows = input.rows();
    cols = input.cols();
    x = input.floats();
    dy = args.next("dy").like(input);
    if (with_bias) bias = args.next("bias").floats(cols);
    use_tanh = args.next("use_tanh").integer();
    dx = args.next("dx").like(input);
    if (with_bias) {
      dbias = args.next("dbias").floats(cols);
      scratch = args.next("workspace");
    }
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

struct BiasGeluGrad : GeluGrad {
  explicit BiasGeluGrad(Arguments& args) : GeluGrad(args, /*with_bias=*/true) {}

  static Shapes output_shapes(InputShapes in) {
    const Shape input = in.next();
    in.skip({"dy"});
    const Shape bias = in.next();
    return {input, bias, column_sums_workspace_shape(input, /*sums=*/1)};
  }
};

namespace backend {
void run(const Gelu& problem, void* stream);
void run(const GeluGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
