// y = activation(input @ weight.T + bias). With `narrow`, each product rounds its factors to
// bfloat16. Each gradient is an op of its own, so that a graph drops those that nobody wants.
#pragma once

#include "core/arguments.h"
#include "core/column_sums.h"
#include "core/options.h"

namespace msf {

// The sizes of a layer: (rows, inputs) in, (rows, outputs) out.
struct DenseSizes {
  int64_t rows, inputs, outputs;

  DenseSizes(const Tensor& input, const Tensor& weight) : rows(input.rows()), inputs(input.cols()) {
    require(input.rank > 0, "input", "must have at least one dimension");
    require(weight.rank == 2 && weight.cols() == inputs, "weight", "must be (outputs, inputs)");
    outputs = weight.rows();
  }

  // The result, or its gradient.
  Span like_result(const Tensor& t, const Tensor& input) const {
    require(t.span.dtype == input.span.dtype, t.name, "has the wrong dtype");
    const bool has_rows =
        t.rank == input.rank && std::equal(t.dims, t.dims + t.rank - 1, input.dims);
    require(has_rows && t.cols() == outputs, t.name, "has the wrong shape");
    return t.span;
  }
};

struct Dense {
  int64_t rows, inputs, outputs;
  Span x, weight, bias, y;
  Span z{};  // What the activation got, for the backward pass.
  const int64_t *activation = nullptr, *narrow;

  explicit Dense(Arguments& args, bool is_activated = false) {
    const Tensor &input = args.next("input"), &matrix = args.next("weight");
    x = input.floats();
    weight = matrix.floats();
    const DenseSizes sizes(input, matrix);
    rows = sizes.rows, inputs = sizes.inputs, outputs = sizes.outputs;
    bias = args.next("bias").optional_floats(outputs);
    if (is_activated) activation = args.next("activation").integer();
    narrow = args.next("narrow").integer();
    y = sizes.like_result(args.next("y"), input);
    if (is_activated) z = sizes.like_result(args.next("z"), input);
  }

  static Shape output_shapes(InputShapes in) {
    Shape shape = in.next();
    const Shape weight = in.next();
    if (!shape.empty() && shape != Shape{-2}) shape.back() = weight.size() == 2 ? weight[0] : -1;
    return shape;
  }
};

struct ActivatedDense : Dense {
  explicit ActivatedDense(Arguments& args) : Dense(args, /*is_activated=*/true) {}

  static Shapes output_shapes(InputShapes in) { return Shapes(2, Dense::output_shapes(in)); }
};

// dz = dy * activation'(z)
struct ActivationGrad {
  int64_t numel;
  Span z, dy, dz;
  const int64_t* activation;

  explicit ActivationGrad(Arguments& args) {
    const Tensor& given = args.next("z");
    numel = given.numel();
    z = given.floats();
    dy = args.next("dy").like(given);
    activation = args.next("activation").integer();
    dz = args.next("dz").like(given);
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

// The two products of the backward pass read the same arguments.
struct DenseGrad {
  int64_t rows, inputs, outputs;
  Span x, weight, dz, gradient;
  const int64_t* narrow;

  DenseGrad(Arguments& args, bool is_of_weight) {
    const Tensor &input = args.next("input"), &matrix = args.next("weight");
    x = input.floats();
    weight = matrix.floats();
    const DenseSizes sizes(input, matrix);
    rows = sizes.rows, inputs = sizes.inputs, outputs = sizes.outputs;
    dz = sizes.like_result(args.next("dz"), input);
    narrow = args.next("narrow").integer();
    gradient = is_of_weight ? args.next("dweight").like(matrix) : args.next("dx").like(input);
  }
};

// dx = dz @ weight
struct DenseInputGrad : DenseGrad {
  explicit DenseInputGrad(Arguments& args) : DenseGrad(args, /*is_of_weight=*/false) {}

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

// dweight = dz.T @ input
struct DenseWeightGrad : DenseGrad {
  explicit DenseWeightGrad(Arguments& args) : DenseGrad(args, /*is_of_weight=*/true) {}

  static Shape output_shapes(InputShapes in) {
    in.skip({"input"});
    return in.next();
  }
};

// dbias = the sum of the rows of dz
struct DenseBiasGrad {
  int64_t rows, cols;
  Span dz, dbias;
  Tensor scratch;

  explicit DenseBiasGrad(Arguments& args) {
    const Tensor &given = args.next("dz"), &bias = args.next("bias");
    rows = given.rows();
    cols = given.cols();
    dz = given.floats();
    bias.floats(cols);
    dbias = args.next("dbias").like(bias);
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) {
    const Shape dz = in.next(), bias = in.next();
    return {bias, column_sums_workspace_shape(dz, /*sums=*/1)};
  }
};

namespace backend {
void run(const Dense& problem, void* stream);
void run(const ActivationGrad& problem, void* stream);
void run(const DenseInputGrad& problem, void* stream);
void run(const DenseWeightGrad& problem, void* stream);
void run(const DenseBiasGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
