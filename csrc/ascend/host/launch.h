// What the files here share. Each turns an op's problem into its kernels' arguments.
#pragma once

#include "ascend/context.h"
#include "ascend/tiling.h"

namespace msf::ascend {

inline int vector_cores() { return 2 * cube_cores(); }

inline MsfSpan of(float* floats) { return of({floats, DType::F32}); }
inline MsfNumber number_at(const float* setting) { return {address(setting)}; }
inline MsfPerTensor numbers_at(PerTensor setting) {
  return {address(setting.values), setting.stride};
}

// CANN's build generates one for each kernel, in aclrtlaunch_<kernel>.h. It takes by pointer the
// struct that the kernel takes by value, and its status is the only sign of a failed launch.
template <class Args>
using Stub = uint32_t (*)(uint32_t blocks, void* stream, Args* args);

template <class Args>
void launch(Stub<Args> stub, int64_t blocks, void* context, Args args) {
  require(context, "the call", "has no context");
  cube_cores();  // Throws on another kind of chip, where a stub does nothing and reports success.
  if (const uint32_t status = stub(blocks, static_cast<Context*>(context)->stream, &args)) {
    throw std::runtime_error("CANN refused a launch, with error " + std::to_string(status));
  }
}

// Sums the columns of `partials`, which has `parts` rows.
void add_up_parts(float* partials, int64_t parts, int64_t cols, Span sums, void* context);

}  // namespace msf::ascend
