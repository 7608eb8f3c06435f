#include "ascend/kernels/multi_tensor.h"

namespace msf::ascend {

// The EmaRule of core/ema.h, with a tile for its temporary.
struct EmaRule : Operands<kUpdated, kRead> {
  float rate;
  const Condition& test;
  const Floats& scratch;

  __aicore__ inline EmaRule(int64_t, const MsfNumber& given_rate, const Condition& test,
                            const Floats& scratch)
      : rate(value_of(given_rate)), test(test), scratch(scratch) {
    if (!is_share(rate)) rate = kNaN;
  }

  __aicore__ inline bool acts() const { return rate != 0; }

  __aicore__ inline void operator()(WholeTile& shadow, const WholeTile& param) const {
    if (rate == 1) return shadow = param;
    const Floats &old = shadow.floats, &given = param.floats;
    const Floats mixed = scratch.first(old.count).sub(given, old).times(rate).plus(old);
    test.where(old, CMPMODE::EQ, given).pick(old, old, mixed);  // A constant infinity stays one.
  }
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_ema(MsfEma args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  update<EmaRule>(core, args.batch, args.rate, core.test, core.allocate());
}
