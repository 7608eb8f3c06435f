#include "core/copy.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const Copy& p, void* context) {
  using namespace ascend;
  for (const MsfBatch& batch : Batches(p.pairs.floats)) {
    launch(msf_launch_copy, context, {batch, number_at(p.condition)});
  }
  for (const MsfBatch& batch : Batches(p.pairs.integers)) {
    launch(msf_launch_copy_integers, context, {batch, number_at(p.condition)});
  }
}

MSF_ENTRY_POINT(Copy)
