// EmaUpdate(shadows..., params..., rate) -> an unused float32[1]
#pragma once

#include "core/tensor.h"

namespace msf {

struct EmaTensor {
  Span shadow, param;
  int64_t numel;
};

// A constant infinity, as in a mask that a model keeps as a buffer, must not turn into a NaN.
template <class V>
MSF_INLINE V averaged(V shadow, V param, float rate) {
  return shadow == param ? shadow : shadow + (param - shadow) * rate;
}

// shadow += rate * (param - shadow). A rate of 1 copies exactly, and 0 touches nothing.
// Integers cannot be averaged, so any other rate copies them too.
struct EmaUpdate {
  std::vector<EmaTensor> tensors;
  const float* rate;

  explicit EmaUpdate(const Args& args) {
    const size_t n = list_length(args, 2, 2);
    tensors.reserve(n);
    for (size_t i = 0; i < n; ++i) {
      const Tensor &shadow = args[i], &param = args[n + i];
      require(param.same_shape(shadow), "params", "must have the shapes of shadows");
      if (is_integer(shadow.span.dtype)) {
        tensors.push_back({shadow.span, like(param, shadow, "params"), shadow.numel()});
      } else {
        tensors.push_back({floats(shadow, "shadows"), floats(param, "params"), shadow.numel()});
      }
    }
    require_distinct(args.data(), n, "shadows");
    rate = number(args[2 * n], "decay");
  }
};

}  // namespace msf
