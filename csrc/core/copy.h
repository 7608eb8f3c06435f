// Copies many tensors in place, under a condition that is on the device.
#pragma once

#include "core/aliasing.h"
#include "core/copy_rule.h"
#include "core/multi_tensor.h"

namespace msf {

// Targets and their sources. Floats may differ in dtype, and integers may not.
struct Pairs {
  Entries<2> floats, integers;

  Pairs() = default;
  Pairs(const List& targets, const List& sources) {
    floats.reserve(targets.length);
    for (int64_t i = 0; i < targets.length; ++i) {
      const Tensor &target = targets[i], &source = sources[i];
      if (is_integer(target.span.dtype)) {
        integers.push_back({{target.span, source.like(target)}, target.numel()});
      } else {
        floats.push_back({{target.floats(), source.shaped_like(target).floats()}, target.numel()});
      }
    }
    require_no_aliasing({targets}, sources);
  }
};

struct Copy {
  Pairs pairs;
  const float* condition;

  Copy(Entries<2> integers, const float* condition) : condition(condition) {
    pairs.integers = std::move(integers);
  }

  explicit Copy(Arguments& args) {
    const int64_t length = args.list_length(/*lists=*/2, /*others=*/2);
    const List targets = args.next_list("targets", length);
    pairs = Pairs(targets, args.next_list("sources", length));
    condition = args.next("condition").number();
    args.next("workspace");  // An op must have an output.
  }

  static Shape output_shapes(InputShapes) { return workspace_shape(0); }
};

namespace backend {
void run(const Copy& problem, void* stream);
}

}  // namespace msf
