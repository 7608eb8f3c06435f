#include "ascend/kernels/multi_tensor.h"

namespace msf::ascend {

// The EmaRule of core/ema.h, with a tile for its temporary.
struct EmaRule : Operands<kUpdated, kRead> {
  float rate;
  const Floats& scratch;

  __aicore__ inline EmaRule(int64_t, const MsfNumber& given_rate, const Floats& scratch)
      : rate(value_of(given_rate)), scratch(scratch) {
    if (!is_share(rate)) rate = kNaN;
  }

  __aicore__ inline bool acts() const { return rate != 0; }

  __aicore__ inline void operator()(WholeTile& shadow, const WholeTile& param) const {
    WholeTile temporary{scratch};
    follow(shadow, param, rate, temporary);
  }
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_ema(MsfEma args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  update<EmaRule>(core, args.batch, args.rate, core.allocate());
}
