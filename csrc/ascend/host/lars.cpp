#include "core/lars.h"
#include "aclrtlaunch_msf_lars_scale.h"
#include "aclrtlaunch_msf_lars_squares.h"
#include "aclrtlaunch_msf_lars_update.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

namespace msf::ascend {
namespace {

MsfLarsSettings addresses_of(const LarsSettings& s) {
  return {numbers_at(s.adapt),   numbers_at(s.lr),        numbers_at(s.weight_decay),
          number_at(s.momentum), number_at(s.dampening),  number_at(s.coefficient),
          number_at(s.epsilon),  number_at(s.loss_scale), MsfInteger{address(s.flags)}};
}

// Two launches, because a barrier across cores can deadlock beside another stream.
void run_lars(const LarsProblem& p, Stub<MsfLars> rule, void* context) {
  const Batches batches(p.entries);
  const MsfSquares squares{of(p.scratch.workspace(2 * batches.tiles)), batches.tiles};
  for (const MsfBatch& batch : batches) {
    const MsfLars args{batch, addresses_of(p.settings), squares};
    launch(aclrtlaunch_msf_lars_squares, batch.tiles.cores, context, args);
    launch(rule, batch.tiles.cores, context, args);
  }
}

}  // namespace
}  // namespace msf::ascend

void msf::backend::run(const LarsUpdate& p, void* context) {
  ascend::run_lars(p, aclrtlaunch_msf_lars_update, context);
}

void msf::backend::run(const LarsScale& p, void* context) {
  ascend::run_lars(p, aclrtlaunch_msf_lars_scale, context);
}

MSF_ENTRY_POINT(LarsUpdate)
MSF_ENTRY_POINT(LarsScale)
