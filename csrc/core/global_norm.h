// norm = sqrt(the sum of the squares of every element of every tensor).
#pragma once

#include "core/multi_tensor.h"

namespace msf {

struct GlobalNorm {
  Entries<1> x;
  float* norm;
  Tensor scratch;

  GlobalNorm(Entries<1> x, float* norm, const Tensor& scratch)
      : x(std::move(x)), norm(norm), scratch(scratch) {}

  explicit GlobalNorm(Arguments& args) {
    const int64_t length = length_given_by(args.next("count"));
    x = float_entries(args.next_list("x", length));
    norm = args.next("norm").float32s(1);
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) {
    // Not 0-d, which MindSpore would take for a number wherever C++ gives the dtypes.
    return {Shape{1}, norms_workspace_shape(in.next_counted_list())};
  }
};

namespace backend {
void run(const GlobalNorm& problem, void* stream);
}

}  // namespace msf
