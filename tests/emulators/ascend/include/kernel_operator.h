// The part of Ascend C that the kernels use, for g++. Every name and signature in namespace AscendC
// is one of CANN's for Atlas A2. What that chip lacks or leaves undefined is an error here.
#pragma once

#define __global__
#ifndef __aicore__  // The lint marks these functions.
#define __aicore__
#endif
#define __gm__
#define ASCEND_IS_AIC (npu::is_cube())
#define ASCEND_IS_AIV (!npu::is_cube())
#define KERNEL_TASK_TYPE_DEFAULT(type) npu::declare(type)
#define ICPU_RUN_KF(kernel, blocks, ...) npu::launch(blocks, [&] { kernel(__VA_ARGS__); })

#include "copies.h"
#include "cube.h"
#include "queues.h"
#include "vector.h"

namespace AscendC {

inline int64_t GetBlockIdx() { return npu::block_index(); }
inline int64_t GetSubBlockIdx() { return npu::sub_block_index(); }

template <class T, class U>
using IsSameType = std::is_same<T, U>;

}  // namespace AscendC
