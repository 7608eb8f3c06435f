// The steps of step_rule.h. Each has two entry points: <Name>Step, and <Name>StepEma with shadows.
#pragma once

#include <array>
#include <tuple>

#include "core/aliasing.h"
#include "core/multi_tensor.h"
#include "core/step_rule.h"

namespace msf {

// Those that a step does not take stay null.
struct StepSettings {
  PerTensor lr, weight_decay, decoupled_decay, rate1, rate2, epsilon, adapt;
  const float *grad_scale, *is_taken, *ema_rate, *step, *gain, *momentum, *dampening, *coefficient;
  const int64_t* flags;
};

// An entry is a weight, its gradient, the optimizer's state and last a shadow. Without an EMA the
// weight stands in for the shadow, which the rule then leaves alone.
template <class Rule>
struct StepProblem {
  Entries<Rule::kCount> entries;
  StepSettings settings{};
  Tensor scratch;

  static Shape output_shapes(InputShapes in) {
    return norms_workspace_shape(in.next_counted_list());
  }

 protected:
  template <class... Names>
  StepProblem(Arguments& args, bool has_ema, Names... state_names) {
    const int64_t length = length_given_by(args.next("count"));
    const List params = args.next_list("params", length), grads = args.next_list("grads", length);
    const auto take = [&](const auto&... state) {
      const List shadows = has_ema ? args.next_list("shadows", length) : params;
      entries = float_entries(params, grads, state..., shadows);
      require_no_aliasing({params, state..., has_ema ? shadows : List{}}, grads);
    };
    std::apply(take, std::array{args.next_list(state_names, length)...});
    if (has_ema) settings.ema_rate = args.next("ema_rate").number();
    settings.grad_scale = args.next("grad_scale").number();
    settings.is_taken = args.next("is_taken").number();
    settings.lr = next_per_tensor(args, "lr");
    settings.weight_decay = next_per_tensor(args, "weight_decay");
  }

  PerTensor next_per_tensor(Arguments& args, const char* name) const {
    return per_tensor(args.next(name), entries.size());
  }
};

struct AdamStep : StepProblem<AdamRule> {
  AdamStep(Arguments& args, bool has_ema) : StepProblem(args, has_ema, "moments1", "moments2") {
    settings.decoupled_decay = next_per_tensor(args, "decoupled_decay");
    settings.rate1 = next_per_tensor(args, "rate1");
    settings.rate2 = next_per_tensor(args, "rate2");
    settings.epsilon = next_per_tensor(args, "epsilon");
    settings.step = args.next("step").number();
    settings.gain = args.next("gain").number();
    scratch = args.next("workspace");
  }
};

struct LambStep : AdamStep {
  using AdamStep::AdamStep;
};

struct MomentumStep : StepProblem<MomentumRule> {
  MomentumStep(Arguments& args, bool has_ema, bool has_trust = false)
      : StepProblem(args, has_ema, "velocities") {
    settings.momentum = args.next("momentum").number();
    settings.dampening = args.next("dampening").number();
    settings.flags = args.next("flags").integer();
    if (has_trust) {
      settings.adapt = next_per_tensor(args, "adapt");
      settings.coefficient = args.next("coefficient").number();
      settings.epsilon = next_per_tensor(args, "epsilon");
    }
    scratch = args.next("workspace");
  }
};

struct LarsStep : MomentumStep {
  LarsStep(Arguments& args, bool has_ema) : MomentumStep(args, has_ema, /*has_trust=*/true) {}
};

namespace backend {
void run(const AdamStep& problem, void* stream);
void run(const LambStep& problem, void* stream);
void run(const MomentumStep& problem, void* stream);
void run(const LarsStep& problem, void* stream);
}  // namespace backend

}  // namespace msf

#define MSF_STEP_ENTRY_POINTS(Problem)                            \
  MSF_ENTRY_POINT_AS(Problem, Problem, (args, /*has_ema=*/false)) \
  MSF_ENTRY_POINT_AS(Problem##Ema, Problem, (args, /*has_ema=*/true))
