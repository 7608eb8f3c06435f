#include "ascend/host/launch.h"
#include "ascend/kernels/multi_tensor.h"
#include "core/entry_point.h"
#include "tests/harness/five.h"

extern "C" __global__ __aicore__ void msf_five(MsfBatch batch, MsfPerTensor rate) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::VectorCore core(pipe);
  msf::ascend::update<msf::FiveRule>(core, batch, rate);
}

void msf::backend::run(const Five& p, void*) {
  const MsfPerTensor rate{ascend::address(p.rate.values), p.rate.stride};
  for (const MsfBatch& batch : ascend::Batches(p.entries)) {
    ICPU_RUN_KF(msf_five, batch.tiles.cores, batch, rate);
  }
}

MSF_ENTRY_POINT(Five)
