#include "ascend/kernels/attention_grad.h"

extern "C" __global__ __aicore__ void msf_attention_key_grad(MsfAttention args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  AscendC::TPipe pipe;
  msf::ascend::run_sides<msf::ascend::KeyGradCube, msf::ascend::GradVector<true>>(pipe, args);
}
