// LarsUpdate takes the whole step of lars_rule.h. LarsScale returns the scaled gradients, for
// another optimizer to step with.
#pragma once

#include "core/aliasing.h"
#include "core/lars_rule.h"
#include "core/multi_tensor.h"

namespace msf {

struct LarsSettings {
  PerTensor adapt, lr, weight_decay;
  const float *momentum, *dampening, *coefficient, *epsilon, *loss_scale;
  const int64_t* flags;
};

// `adapt` has a value for each tensor, and comes first to give the length of the lists.
inline LarsSettings read_lars_settings(const Tensor& adapt, Arguments& args) {
  return {per_tensor(adapt, adapt.numel()),
          per_tensor(args.next("lr"), adapt.numel()),
          per_tensor(args.next("weight_decay"), adapt.numel()),
          args.next("momentum").number(),
          args.next("dampening").number(),
          args.next("coefficient").number(),
          args.next("epsilon").number(),
          args.next("loss_scale").number(),
          args.next("flags").integer()};
}

struct LarsProblem {
  Entries<3> entries;
  LarsSettings settings;
  Tensor scratch;
};

struct LarsUpdate : LarsProblem {
  explicit LarsUpdate(Arguments& args) {
    const Tensor& adapt = args.next("adapt");
    const int64_t length = length_given_by(adapt);
    const List params = args.next_list("params", length);
    const List grads = args.next_list("grads", length);
    const List velocities = args.next_list("velocities", length);
    settings = read_lars_settings(adapt, args);
    scratch = args.next("workspace");
    entries = float_entries(params, grads, velocities);
    require_no_aliasing({params, velocities}, grads);
  }

  static Shape output_shapes(InputShapes in) {
    return norms_workspace_shape(in.next_counted_list());
  }
};

struct LarsScale : LarsProblem {
  explicit LarsScale(Arguments& args) {
    const Tensor& adapt = args.next("adapt");
    const int64_t length = length_given_by(adapt);
    const List params = args.next_list("params", length);
    const List grads = args.next_list("grads", length);
    settings = read_lars_settings(adapt, args);
    entries = float_entries(params, grads, args.next_list("scaled", length));
    scratch = args.next("workspace");
  }

  static Shapes output_shapes(InputShapes in) {
    return with_norms_workspace(in.next_counted_list());
  }
};

namespace backend {
void run(const LarsUpdate& problem, void* stream);
void run(const LarsScale& problem, void* stream);
}  // namespace backend

}  // namespace msf
