// y = activation(gate) * up. So dgate = activation'(gate) * dy * up, and dup = activation(gate) *
// dy.
//
// Swiglu is the same with SiLU, and finds gate and up in the two halves of each row of its input.
#pragma once

#include "core/arguments.h"
#include "core/options.h"

namespace msf {

// y and dy are contiguous. The rows of gate, up and their gradients are `pitch` elements apart.
struct Gate {
  int64_t rows, cols, pitch;
  Span gate, up;
  const int64_t* chosen = nullptr;

  MSF_INLINE int64_t activation() const { return chosen ? *chosen : int64_t{kSilu}; }

 protected:
  // As one row. Returns the tensor that all the others are like.
  const Tensor& read_two(Arguments& args) {
    const Tensor& first = args.next("gate");
    rows = 1, cols = pitch = first.numel();
    gate = first.floats();
    up = args.next("up").like(first);
    return first;
  }

  const Tensor& read_halves(Arguments& args) {
    const Tensor& input = args.next("input");
    gate = input.floats();
    require(input.cols() % 2 == 0, "input", "must have a last axis of even size");
    rows = input.rows(), pitch = input.cols(), cols = pitch / 2;
    up = second_half(gate);
    return input;
  }

  Span second_half(Span matrix) const { return matrix + (rows > 0 ? cols : 0); }

  Span like_a_half(const Tensor& tensor) const {
    require(tensor.span.dtype == gate.dtype, tensor.name, "has the wrong dtype");
    return tensor.floats(rows * cols);
  }
};

struct Gated : Gate {
  Span y;
};

struct GatedGrad : Gate {
  Span dy, dgate, dup;
};

struct GatedActivation : Gated {
  explicit GatedActivation(Arguments& args) {
    const Tensor& model = read_two(args);
    chosen = args.next("activation").integer();
    y = args.next("y").like(model);
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

struct GatedActivationGrad : GatedGrad {
  explicit GatedActivationGrad(Arguments& args) {
    const Tensor& model = read_two(args);
    dy = args.next("dy").like(model);
    chosen = args.next("activation").integer();
    dgate = args.next("dgate").like(model);
    dup = args.next("dup").like(model);
  }

  static Shapes output_shapes(InputShapes in) { return Shapes(2, in.next()); }
};

struct Swiglu : Gated {
  explicit Swiglu(Arguments& args) {
    read_halves(args);
    y = like_a_half(args.next("y"));
  }

  static Shape output_shapes(InputShapes in) {
    Shape shape = in.next();
    if (last_dim(shape) > 1) shape.back() /= 2;
    return shape;
  }
};

struct SwigluGrad : GatedGrad {
  explicit SwigluGrad(Arguments& args) {
    const Tensor& input = read_halves(args);
    dy = like_a_half(args.next("dy"));
    dgate = args.next("dx").like(input);
    dup = second_half(dgate);
  }

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

namespace backend {
void run(const Gated& problem, void* stream);
void run(const GatedGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
