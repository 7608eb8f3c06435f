// ClipByGlobalNorm(count, x..., clip_norm) -> y..., workspace
// Only the shape of `count` matters: it tells InferShape the list length.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace msf {

struct ClipTensor {
  Span x, y;
  int64_t numel;
};

// A NaN norm gives a NaN factor, so that a diverged step stays visible.
MSF_INLINE float clip_factor(double sum_of_squares, float clip_norm) {
  const double norm = sqrt(sum_of_squares);
  return norm <= clip_norm ? 1.0f : static_cast<float>(clip_norm / norm);
}

struct ClipByGlobalNorm {
  std::vector<ClipTensor> tensors;
  const float* clip_norm;
  Tensor scratch;

  explicit ClipByGlobalNorm(const Args& args) {
    const size_t n = list_length(args, 2, 3);
    tensors.reserve(n);
    for (size_t i = 0; i < n; ++i) {
      const Tensor &x = args[1 + i], &y = args[n + 2 + i];
      tensors.push_back({floats(x, "x"), like(y, x, "output"), x.numel()});
    }
    clip_norm = number(args[n + 1], "clip_norm");
    scratch = args.back();
  }
};

}  // namespace msf
