// Short kernels whose cost can be worked out by hand: `counted_ascend <kernel>` prints each count
// that is not 0, for the first block.
#include <iostream>
#include <map>
#include <string>

#include "ascend/kernels/common.h"

namespace msf::ascend {
namespace {

alignas(64) float memory[2][2048];

struct Kernel {
  TPipe pipe;

  template <class T = float, TPosition kAt = TPosition::VECCALC>
  LocalTensor<T> buffer() {
    TBuf<kAt> buf;
    pipe.InitBuffer(buf, 8192);
    return buf.template Get<T>();
  }
  GlobalTensor<float> gm() {
    return global<float>(reinterpret_cast<uintptr_t>(memory[GetBlockIdx()]));
  }

  void partial_repeat() { Adds(buffer(), buffer(), 1.0f, 641); }
  void exponential() { Exp(buffer(), buffer(), 640); }
  void widening() { Cast(buffer(), buffer<half>(), RoundMode::CAST_NONE, 640); }
  void whole_reduce() { WholeReduceSum(buffer(), buffer(), 8, 10, 1, 1, 8); }
  void block_reduce() { BlockReduceMax(buffer(), buffer(), 10, 64, 1, 1, 8); }
  void three_operands() { FusedMulAdd(buffer(), buffer(), buffer(), 640); }
  void two_operands() {
    const auto x = buffer();
    FusedMulAdd(buffer(), x, x, 640);
  }
  void one_bank_group() { Abs(buffer(), buffer(), 64, 10, {1, 16, 8, 1}); }
  void round_trip() {
    const auto x = buffer();
    DataCopy(x, gm(), 1024);
    order<HardEvent::MTE2_S>();
    order<HardEvent::MTE2_MTE3>();
    DataCopyPad(gm(), x, {1, 2048, 0, 0, 0});
  }
  void mixed_product() {
    if ASCEND_IS_AIV
      return;
    const auto l1 = buffer<half, TPosition::A1>();
    const auto a = buffer<half, TPosition::A2>(), b = buffer<half, TPosition::B2>();
    const auto c = buffer<float, TPosition::CO1>();
    LoadData(a, l1, LoadData2DParams(0, 8, 1, 0, 0, false, 0));
    LoadData(b, l1, LoadData2DParams(0, 12, 1, 0, 0, false, 0));
    order<HardEvent::MTE1_M>();
    Mmad(c, a, b, {32, 48, 64, true});
    order<HardEvent::M_FIX>();
    Fixpipe(gm(), c, FixpipeParamsV220(48, 32, 32, 48, false));
  }
};

void run(void (Kernel::*body)(), bool is_mixed) {
  KERNEL_TASK_TYPE_DEFAULT(is_mixed ? KERNEL_TYPE_MIX_AIC_1_2 : KERNEL_TYPE_AIV_ONLY);
  Kernel kernel;
  (kernel.*body)();
}

void print(const char* name, int64_t count) {
  if (count) std::cout << name << '=' << count << ' ';
}

}  // namespace
}  // namespace msf::ascend

int main(int, char** argv) {
  using namespace msf::ascend;
#define K(name)          \
  {                      \
    #name, &Kernel::name \
  }
  const std::map<std::string, void (Kernel::*)()> kernels = {
      K(partial_repeat), K(exponential),  K(widening),       K(whole_reduce), K(block_reduce),
      K(three_operands), K(two_operands), K(one_bank_group), K(round_trip),   K(mixed_product)};
  const std::string name = argv[1];
  const bool is_mixed = name.rfind("mixed", 0) == 0;
  ICPU_RUN_KF(run, 2, kernels.at(name), is_mixed);
  npu::Tallies tallies;
  npu::TakeTallies(&tallies);
  const npu::Tally& core = tallies.cores[0][is_mixed ? 2 : 0];
  for (int pipe = 0; pipe < PIPE_ALL; ++pipe) print(npu::kPipeNames[pipe], core.cycles[pipe]);
  print("stalls", core.scalar_stalls);
  print("bytes", core.global_bytes);
  print("least", tallies.least_cycles);
}
