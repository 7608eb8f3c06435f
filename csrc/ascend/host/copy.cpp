#include "core/copy.h"
#include "aclrtlaunch_msf_copy.h"
#include "aclrtlaunch_msf_copy_integers.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const Copy& p, void* context) {
  using namespace ascend;
  for (const MsfBatch& batch : Batches(p.pairs.floats)) {
    launch(aclrtlaunch_msf_copy, batch.tiles.cores, context, {batch, number_at(p.condition)});
  }
  for (const MsfBatch& batch : Batches(p.pairs.integers)) {
    launch(aclrtlaunch_msf_copy_integers, batch.tiles.cores, context,
           {batch, number_at(p.condition)});
  }
}

MSF_ENTRY_POINT(Copy)
