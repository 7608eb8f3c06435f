// A GlobalNorm and then the rule of clip_rule.h, in one call: MindSpore charges for each input.
#pragma once

#include "core/clip_rule.h"
#include "core/global_norm.h"

namespace msf {

struct ClipByGlobalNorm {
  Entries<1> x;
  Entries<2> x_and_y;
  const float* clip_norm;
  Tensor scratch;

  explicit ClipByGlobalNorm(Arguments& args) {
    const int64_t length = length_given_by(args.next("count"));
    const List inputs = args.next_list("x", length);
    x = float_entries(inputs);
    clip_norm = args.next("clip_norm").number();
    x_and_y = float_entries(inputs, args.next_list("y", length));
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) {
    return with_norms_workspace(in.next_counted_list());
  }

  // It leaves the norm in the last float of the workspace, which the sums of squares never use.
  GlobalNorm norm_in_workspace() const {
    return {x, scratch.workspace(1) + scratch.numel() - 1, scratch};
  }
};

// The second half alone, for a part of a list whose norm is known.
struct ClipByNorm {
  Entries<2> x_and_y;
  const float *norm, *clip_norm;

  ClipByNorm(const ClipByGlobalNorm& whole, const float* norm)
      : x_and_y(whole.x_and_y), norm(norm), clip_norm(whole.clip_norm) {}

  explicit ClipByNorm(Arguments& args) {
    const int64_t length = length_given_by(args.next("count"));
    const List inputs = args.next_list("x", length);
    norm = args.next("norm").number();
    clip_norm = args.next("clip_norm").number();
    x_and_y = float_entries(inputs, args.next_list("y", length));
    args.next("workspace");  // With it, a list of one tensor gives a tuple too.
  }

  static Shapes output_shapes(InputShapes in) {
    Shapes shapes = in.next_counted_list();
    shapes.push_back(workspace_shape(0));
    return shapes;
  }
};

namespace backend {
void run(const ClipByGlobalNorm& problem, void* stream);
void run(const ClipByNorm& problem, void* stream);
}  // namespace backend

}  // namespace msf
