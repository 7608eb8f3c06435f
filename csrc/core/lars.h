// LarsUpdate(adapt, params..., grads..., velocities..., lr, weight_decay,
//            momentum, dampening, coefficient, epsilon, loss_scale, flags) -> workspace
// `adapt` comes first because its shape is the only way for InferShape to learn the list length.
#pragma once

#include "core/lars_rule.h"
#include "core/tensor.h"

namespace msf {

struct LarsTensor {
  Span weight, grad, velocity;
  int64_t numel;
};

inline PerTensor per_tensor(const Tensor& t, size_t tensors, const char* name) {
  const bool shared = t.numel() == 1;
  return {float32s(t, shared ? 1 : tensors, name), shared ? 0 : 1};
}

struct LarsUpdate {
  std::vector<LarsTensor> tensors;
  LarsSettings settings;
  Tensor scratch;

  explicit LarsUpdate(const Args& args) {
    const size_t n = list_length(args, 3, 10);
    const Tensor *weights = &args[1], *grads = weights + n, *velocities = grads + n;
    tensors.reserve(n);
    for (size_t i = 0; i < n; ++i) {
      require(grads[i].same_shape(weights[i]), "grads", "must have the shapes of params");
      require(velocities[i].same_shape(weights[i]), "velocities", "must have the shapes of params");
      tensors.push_back({floats(weights[i], "params"), floats(grads[i], "grads"),
                         floats(velocities[i], "velocities"), weights[i].numel()});
    }
    Args targets(weights, weights + n);
    targets.insert(targets.end(), velocities, velocities + n);
    require_distinct(targets.data(), targets.size(), "params and velocities");

    const Tensor* rest = velocities + n;
    settings = {per_tensor(args[0], n, "adapt"),
                per_tensor(rest[0], n, "lr"),
                per_tensor(rest[1], n, "weight_decay"),
                number(rest[2], "momentum"),
                number(rest[3], "dampening"),
                number(rest[4], "coefficient"),
                number(rest[5], "epsilon"),
                number(rest[6], "loss_scale"),
                integer(rest[7], "flags")};
    scratch = rest[8];
  }
};

}  // namespace msf
