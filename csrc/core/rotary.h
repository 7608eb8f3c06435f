// Rotary position embedding (Su et al., "RoFormer"). The last axis of x holds pairs (a, b): its two
// halves, or neighbours if they are interleaved. cos and sin are paired alike, and
//
//   y = (a * cos_a - b * sin_a,  b * cos_b + a * sin_b)
#pragma once

#include "core/arguments.h"

namespace msf {

// Of floats, or of vectors that hold a pair in each lane.
template <class V>
struct Pair {
  V a, b;
};

// The gradient of x is the transposed map, applied to dy.
template <bool kIsTransposed, class V>
MSF_INLINE Pair<V> rotate(Pair<V> x, Pair<V> cos, Pair<V> sin) {
  const V to_a = kIsTransposed ? sin.b : -sin.a, to_b = kIsTransposed ? -sin.a : sin.b;
  return {x.a * cos.a + x.b * to_a, x.b * cos.b + x.a * to_b};
}

template <class V>
MSF_INLINE void add_table_gradients(Pair<V> x, Pair<V> dy, Pair<V>& dcos, Pair<V>& dsin) {
  dcos = {dcos.a + dy.a * x.a, dcos.b + dy.b * x.b};
  dsin = {dsin.a - dy.a * x.b, dsin.b + dy.b * x.a};
}

// x has three axes of rows. Along each of them the tables have its size, or one row that all share.
struct RotaryRows {
  static constexpr int kAxes = 3;

  int64_t rows, table_rows, pairs, sizes[kAxes];
  int64_t table_steps[kAxes];  // In rows, and 0 along a shared axis.
  Span x, cos, sin;
  const int64_t* mode;  // 1 if the pairs are interleaved.

  MSF_INLINE int64_t table_row(int64_t row) const {
    const int64_t outer = row / sizes[2];
    return outer / sizes[1] * table_steps[0] + outer % sizes[1] * table_steps[1] +
           row % sizes[2] * table_steps[2];
  }

  // The nth of the rows / table_rows rows that read one row of the tables.
  MSF_INLINE int64_t reader(int64_t of_table_row, int64_t n) const {
    const auto index = [&](int64_t size, bool is_shared) {
      const int64_t rest = is_shared ? n : of_table_row;
      n = is_shared ? rest / size : n;
      of_table_row = is_shared ? of_table_row : rest / size;
      return rest % size;
    };
    const int64_t inner = index(sizes[2], table_steps[2] == 0);
    const int64_t middle = index(sizes[1], table_steps[1] == 0);
    return (index(sizes[0], table_steps[0] == 0) * sizes[1] + middle) * sizes[2] + inner;
  }

 protected:
  struct Inputs {
    const Tensor &x, &cos, &sin;
  };

  Inputs read_inputs(Arguments& args, const char* first_name) {
    const Tensor& input = args.next(first_name);
    x = input.floats();
    require(input.rank == kAxes + 1 && input.cols() % 2 == 0, input.name,
            "must have four axes, and an even size along the last");
    const Tensor& table = args.next("cos");
    cos = table.floats();
    require(table.rank == input.rank && table.cols() == input.cols(), "cos", "has the wrong shape");
    rows = input.rows(), table_rows = 1, pairs = input.cols() / 2;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const int64_t size = table.dims[axis];
      sizes[axis] = input.dims[axis];
      require(size == 1 || size == sizes[axis], "cos", "does not broadcast");
      table_steps[axis] = size == 1 ? 0 : table_rows;
      table_rows *= size;
    }
    const Tensor& other = args.next("sin").shaped_like(table);
    sin = other.floats();
    return {input, table, other};
  }
};

// Transposed, x is the gradient of the result, and y that of the input.
template <bool kIsTransposed>
struct Rotation : RotaryRows {
  Span y;

  explicit Rotation(Arguments& args) {
    const Inputs inputs = read_inputs(args, kIsTransposed ? "dy" : "x");
    mode = args.next("mode").integer();
    y = args.next(kIsTransposed ? "dx" : "y").like(inputs.x);
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

using Rotary = Rotation<false>;
using RotaryGrad = Rotation<true>;

// An op of its own, because tables are usually constants. It reads the values of neither.
struct RotaryTableGrad : RotaryRows {
  Span dy, dcos, dsin;

  explicit RotaryTableGrad(Arguments& args) {
    const Inputs inputs = read_inputs(args, "x");
    dy = args.next("dy").like(inputs.x);
    mode = args.next("mode").integer();
    dcos = args.next("dcos").like(inputs.cos);
    dsin = args.next("dsin").like(inputs.sin);
  }

  static Shapes output_shapes(InputShapes in) {
    in.skip({"x"});
    const Shape of_cos = in.next();
    return {of_cos, in.next()};
  }
};

namespace backend {
void run(const Rotary& problem, void* stream);
void run(const RotaryGrad& problem, void* stream);
void run(const RotaryTableGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
