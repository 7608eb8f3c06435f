// LarsUpdate(adapt, params..., grads..., velocities..., settings...) -> workspace
// LarsScale(adapt, params..., grads..., settings...) -> scaled grads..., workspace
//
// The settings are lr, weight_decay, momentum, dampening, coefficient, epsilon, loss_scale, flags.
// `adapt` comes first because its shape is the only way for InferShape to learn the list length.
#pragma once

#include "core/lars_rule.h"
#include "core/tensor.h"

namespace msf {

struct LarsTensor {
  Span weight, grad;
  Span result;  // The velocity, or under `scale_only` the scaled gradient.
  int64_t numel;
};

inline PerTensor per_tensor(const Tensor& t, size_t tensors, const char* name) {
  const bool shared = t.numel() == 1;
  return {float32s(t, shared ? 1 : tensors, name), shared ? 0 : 1};
}

struct Lars {
  std::vector<LarsTensor> tensors;
  LarsSettings settings;
  bool scale_only;
  Tensor scratch;

  Lars(const Args& args, bool scale_only) : scale_only(scale_only) {
    constexpr size_t kSettings = 8;
    const size_t n = list_length(args, 3, kSettings + 2);
    const Tensor *weights = &args[1], *grads = weights + n;
    const Tensor* results = grads + n + (scale_only ? kSettings : 0);
    const Tensor* rest = grads + n + (scale_only ? 0 : n);
    tensors.reserve(n);
    for (size_t i = 0; i < n; ++i) {
      require(grads[i].same_shape(weights[i]), "grads", "must have the shapes of params");
      require(results[i].same_shape(weights[i]), "velocities", "must have the shapes of params");
      tensors.push_back({floats(weights[i], "params"), floats(grads[i], "grads"),
                         floats(results[i], "velocities"), weights[i].numel()});
    }
    Args targets(weights, weights + n);
    targets.insert(targets.end(), results, results + n);
    require_distinct(targets.data(), targets.size(), "params and velocities");

    settings = {per_tensor(args[0], n, "adapt"),
                per_tensor(rest[0], n, "lr"),
                per_tensor(rest[1], n, "weight_decay"),
                number(rest[2], "momentum"),
                number(rest[3], "dampening"),
                number(rest[4], "coefficient"),
                number(rest[5], "epsilon"),
                number(rest[6], "loss_scale"),
                integer(rest[7], "flags")};
    scratch = args.back();
  }
};

}  // namespace msf
