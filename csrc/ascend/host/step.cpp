#include "core/step.h"
#include "aclrtlaunch_msf_adam_step.h"
#include "aclrtlaunch_msf_lamb_squares.h"
#include "aclrtlaunch_msf_lars_step_squares.h"
#include "aclrtlaunch_msf_momentum_step.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

namespace msf::ascend {
namespace {

MsfStepSettings addresses_of(const StepSettings& s) {
  return {numbers_at(s.lr),
          numbers_at(s.weight_decay),
          numbers_at(s.decoupled_decay),
          numbers_at(s.rate1),
          numbers_at(s.rate2),
          numbers_at(s.epsilon),
          numbers_at(s.adapt),
          number_at(s.grad_scale),
          number_at(s.is_taken),
          number_at(s.ema_rate),
          number_at(s.step),
          number_at(s.gain),
          number_at(s.momentum),
          number_at(s.dampening),
          number_at(s.coefficient),
          MsfInteger{address(s.flags)}};
}

// Without `sum_squares`, the step finds no squares and takes a trust ratio of 1.
template <class Rule>
void run_step(const StepProblem<Rule>& p, Stub<MsfStep> sum_squares, Stub<MsfStep> step,
              void* context) {
  const Batches batches(p.entries);
  MsfSquares squares{};
  if (sum_squares) squares = {of(p.scratch.workspace(2 * batches.tiles)), batches.tiles};
  for (const MsfBatch& batch : batches) {
    const MsfStep args{batch, addresses_of(p.settings), squares};
    if (sum_squares) launch(sum_squares, batch.tiles.cores, context, args);
    launch(step, batch.tiles.cores, context, args);
  }
}

}  // namespace
}  // namespace msf::ascend

void msf::backend::run(const AdamStep& p, void* context) {
  ascend::run_step(p, nullptr, aclrtlaunch_msf_adam_step, context);
}

void msf::backend::run(const LambStep& p, void* context) {
  ascend::run_step(p, aclrtlaunch_msf_lamb_squares, aclrtlaunch_msf_adam_step, context);
}

void msf::backend::run(const MomentumStep& p, void* context) {
  ascend::run_step(p, nullptr, aclrtlaunch_msf_momentum_step, context);
}

void msf::backend::run(const LarsStep& p, void* context) {
  ascend::run_step(p, aclrtlaunch_msf_lars_step_squares, aclrtlaunch_msf_momentum_step, context);
}

MSF_STEP_ENTRY_POINTS(AdamStep)
MSF_STEP_ENTRY_POINTS(LambStep)
MSF_STEP_ENTRY_POINTS(MomentumStep)
MSF_STEP_ENTRY_POINTS(LarsStep)
