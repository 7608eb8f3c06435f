// Small kernels with one fault each: `faulty_ascend <kernel> <1 for the fault, 0 for its cure>`.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

#include "ascend/kernels/common.h"

namespace msf::ascend {
namespace {

alignas(64) float memory[4096];
bool is_faulty;

struct Kernel {
  TPipe pipe;

  template <class T = float, TPosition kAt = TPosition::VECCALC>
  LocalTensor<T> buffer(uint32_t bytes = 256) {
    TBuf<kAt> buf;
    pipe.InitBuffer(buf, bytes);
    return buf.template Get<T>();
  }
  template <HardEvent kEvent>
  void order_unless_faulty() {
    if (!is_faulty) order<kEvent>();
  }
  GlobalTensor<float> gm(int64_t at = 0) {
    return global<float>(reinterpret_cast<uintptr_t>(memory + at));
  }
  void store(int64_t at, const LocalTensor<float>& x) { DataCopyPad(gm(at), x, {1, 32, 0, 0, 0}); }

  void capacity() { buffer(184 * 1024 + is_faulty); }
  void bounds() { Duplicate(buffer(), 0.0f, 64 + is_faulty); }
  void alignment() { Duplicate(buffer()[8 - is_faulty], 0.0f, 8); }
  void partial_copy() { DataCopy(buffer(), gm(), 8 + is_faulty); }
  void field_range() { DataCopyPad(gm(), buffer(), {uint16_t(4095 + is_faulty), 0, 0, 0, 0}); }
  void cube_field_range() { Nd2NzParams(1, 1, 16, 0, 65535 + is_faulty, 16, 1, 0); }
  void partial_comparison() {
    CompareScalar(buffer<uint8_t>(), buffer(), 0.0f, CMPMODE::EQ, 64 - is_faulty);
  }

  void overlap() {
    const auto x = buffer();
    Muls(x[is_faulty ? 8 : 16], x, 2.0f, 16);
  }
  void mask_range() { Abs(buffer(), buffer(), 64 + is_faulty, 1, {1, 1, 8, 8}); }
  void overlap_in_a_repeat() {
    const auto x = buffer();
    Abs(x[is_faulty ? 8 : 16], x, 16, 1, {1, 1, 8, 8});
  }
  void overlap_across_repeats() {
    const auto x = buffer();
    Abs(x[is_faulty ? 8 : 16], x, 8, 2, {1, 1, 1, 1});
  }
  void block_sums_alignment() { BlockReduceSum(buffer()[8 - is_faulty], buffer(), 1, 64, 1, 1, 8); }
  void masked_block() {
    const auto x = buffer(), sums = buffer();
    Duplicate(x, 0.0f, 64);
    PipeBarrier<PIPE_V>();
    BlockReduceSum(sums, x, 1, 9 - is_faulty, 1, 1, 8);
    order<HardEvent::V_S>();
    npu::expect(sums.GetValue(1) == 0, "wrong values");
  }
  void rounding() {
    Cast(buffer<bfloat16_t>(), buffer(), is_faulty ? RoundMode::CAST_NONE : RoundMode::CAST_RINT,
         8);
  }
  void padding() {
    const auto x = buffer(), sum = buffer();
    DataCopyPad(x, gm(), {1, 12, 0, 0, 0}, {});
    order<HardEvent::MTE2_V>();
    WholeReduceSum(sum, x, is_faulty ? 8 : 3, 1, 1, 1, 8);
    order<HardEvent::V_S>();
    npu::expect(sum.GetValue(0) == 0, "wrong values");
  }

  void vector_after_vector() {
    const auto x = buffer();
    Duplicate(x, 1.0f, 8);
    if (!is_faulty) PipeBarrier<PIPE_V>();
    Exp(x, x, 8);
  }
  void vector_after_load() {
    const auto x = buffer();
    DataCopy(x, gm(), 8);
    order_unless_faulty<HardEvent::MTE2_V>();
    Exp(x, x, 8);
  }
  void load_after_vector() {
    const auto x = buffer();
    Exp(buffer(), x, 8);
    order_unless_faulty<HardEvent::V_MTE2>();
    DataCopy(x, gm(), 8);
  }
  void scalar_after_vector() {
    const auto x = buffer();
    Duplicate(x, 1.0f, 8);
    order_unless_faulty<HardEvent::V_S>();
    x.GetValue(0);
  }
  void vector_after_scalar() {
    const auto x = buffer();
    x.SetValue(0, 1);
    order_unless_faulty<HardEvent::S_V>();
    Exp(x, x, 8);
  }
  void load_after_store() {
    store(8 * GetBlockIdx(), buffer());
    order_unless_faulty<HardEvent::MTE3_MTE2>();
    DataCopy(buffer(), gm(8 * GetBlockIdx()), 8);
  }

  void double_set() {
    SetFlag<HardEvent::V_S>(0);
    SetFlag<HardEvent::V_S>(!is_faulty);
    WaitFlag<HardEvent::V_S>(0);
    WaitFlag<HardEvent::V_S>(1);
  }
  void missing_set() {
    if (!is_faulty) SetFlag<HardEvent::V_S>(0);
    WaitFlag<HardEvent::V_S>(0);
  }
  void leftover_set() {
    SetFlag<HardEvent::V_S>(0);
    if (!is_faulty) WaitFlag<HardEvent::V_S>(0);
  }
  void exhausted_queue() {
    TQue<TPosition::VECIN, 1> queue;
    pipe.InitBuffer(queue, 2 - is_faulty, 32);
    auto a = queue.AllocTensor<float>(), b = queue.AllocTensor<float>();
    queue.FreeTensor(a);
    queue.FreeTensor(b);
  }
  void leaked_buffer() {
    TQue<TPosition::VECIN, 1> queue;
    pipe.InitBuffer(queue, 1, 32);
    auto x = queue.AllocTensor<float>();
    if (!is_faulty) queue.FreeTensor(x);
  }

  void overlapping_blocks() { store((8 - is_faulty) * GetBlockIdx(), buffer()); }
  void shared_cache_line() { gm().SetValue((is_faulty ? 1 : 16) * GetBlockIdx(), 1); }
  void stale_scalar() {
    is_faulty ? gm().GetValue(0) : setting<float>(reinterpret_cast<uintptr_t>(memory));
  }

  // In a mixed kernel, where block b has 256 floats.
  void hand_over(bool is_signalled, bool is_awaited) {
    if ASCEND_IS_AIC {
      const auto result = buffer<float, TPosition::CO1>(1024);
      Fixpipe(gm(256 * GetBlockIdx()), result, FixpipeParamsV220(16, 16, 16, 16, false));
      if (is_signalled) CrossCoreSetFlag<2, PIPE_FIX>(0);
    } else {
      if (is_awaited) CrossCoreWaitFlag(0);
      DataCopy(buffer(), gm(256 * (GetBlockIdx() / 2)), 8);
    }
  }
  void mixed_unordered() { hand_over(!is_faulty, !is_faulty); }
  void mixed_deadlock() { hand_over(!is_faulty, true); }
  void mixed_double_set() {
    for (const uint16_t id : {0, is_faulty ? 0 : 1}) {
      ASCEND_IS_AIC ? CrossCoreSetFlag<2, PIPE_FIX>(id) : CrossCoreWaitFlag(id);
    }
  }
  void mixed_small_products() {
    if ASCEND_IS_AIV
      return;
    const auto a = buffer<half, TPosition::A2>(512), b = buffer<half, TPosition::B2>(512);
    const auto c = buffer<float, TPosition::CO1>(1024);
    Mmad(c, a, b, {16, 16, 16, true});
    if (!is_faulty) PipeBarrier<PIPE_M>();
    Mmad(c, a, b, {16, 16, 16, false});
  }
  void mixed_event_ids() {
    if ASCEND_IS_AIV
      return;
    TQue<TPosition::A2, 1> queue;
    pipe.InitBuffer(queue, 5 + is_faulty, 512);
    for (int i = 0; i < 6; ++i) {
      auto x = queue.AllocTensor<half>();
      queue.FreeTensor(x);
    }
  }
  void mixed_wrong_core() {
    if (!is_faulty && ASCEND_IS_AIC) return;
    buffer();
  }

#ifdef BFLOAT16_ARITHMETIC
  void must_not_compile() {
    Add(buffer<bfloat16_t>(), buffer<bfloat16_t>(), buffer<bfloat16_t>(), 8);
  }
#endif
};

void run(void (Kernel::*body)(), bool is_mixed) {
  KERNEL_TASK_TYPE_DEFAULT(is_mixed ? KERNEL_TYPE_MIX_AIC_1_2 : KERNEL_TYPE_AIV_ONLY);
  Kernel kernel;
  (kernel.*body)();
}

}  // namespace
}  // namespace msf::ascend

int main(int, char** argv) try {
  using namespace msf::ascend;
#define K(name) {#name, &Kernel::name}
  const std::map<std::string, void (Kernel::*)()> kernels = {K(capacity),
                                                             K(bounds),
                                                             K(alignment),
                                                             K(partial_copy),
                                                             K(field_range),
                                                             K(cube_field_range),
                                                             K(partial_comparison),
                                                             K(overlap),
                                                             K(mask_range),
                                                             K(overlap_in_a_repeat),
                                                             K(overlap_across_repeats),
                                                             K(block_sums_alignment),
                                                             K(masked_block),
                                                             K(rounding),
                                                             K(padding),
                                                             K(vector_after_vector),
                                                             K(vector_after_load),
                                                             K(load_after_vector),
                                                             K(scalar_after_vector),
                                                             K(vector_after_scalar),
                                                             K(load_after_store),
                                                             K(double_set),
                                                             K(missing_set),
                                                             K(leftover_set),
                                                             K(exhausted_queue),
                                                             K(leaked_buffer),
                                                             K(overlapping_blocks),
                                                             K(shared_cache_line),
                                                             K(stale_scalar),
                                                             K(mixed_unordered),
                                                             K(mixed_deadlock),
                                                             K(mixed_double_set),
                                                             K(mixed_small_products),
                                                             K(mixed_event_ids),
                                                             K(mixed_wrong_core)};
  const std::string name = argv[1];
  is_faulty = argv[2][0] == '1';
  ICPU_RUN_KF(run, 2, kernels.at(name), name.rfind("mixed", 0) == 0);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
