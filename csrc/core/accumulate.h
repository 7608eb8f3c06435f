// The GlobalNorm of the gradients, and then the rule of accumulate_rule.h.
#pragma once

#include "core/accumulate_rule.h"
#include "core/aliasing.h"
#include "core/global_norm.h"

namespace msf {

struct ClipAndAccumulate {
  Entries<1> grads;
  Entries<2> sums_and_grads;
  const float* clip_norm;
  float* norm;
  Tensor scratch;

  explicit ClipAndAccumulate(Arguments& args) {
    const int64_t length = length_given_by(args.next("count"));
    const List sums = args.next_list("sums", length), added = args.next_list("grads", length);
    grads = float_entries(added);
    sums_and_grads = float_entries(sums, added);
    require_no_aliasing({sums}, added);
    clip_norm = args.next("clip_norm").number();
    norm = args.next("norm").float32s(1);
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) { return GlobalNorm::output_shapes(in); }

  GlobalNorm norm_of_grads() const { return {grads, norm, scratch}; }
};

namespace backend {
void run(const ClipAndAccumulate& problem, void* stream);
}

}  // namespace msf
