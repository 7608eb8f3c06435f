// What the files here share. Each turns an op's problem into its kernels' arguments.
#pragma once

#include "ascend/context.h"
#include "ascend/tiling.h"

namespace msf::ascend {

inline int vector_cores() { return 2 * cube_cores(); }

inline MsfSpan of(float* floats) { return of({floats, DType::F32}); }
inline MsfNumber number_at(const float* setting) { return {address(setting)}; }

template <class Args>
void launch(void (*launcher)(void*, const Args*), void* context, const Args& args) {
  require(context, "the call", "has no context");
  launcher(static_cast<Context*>(context)->stream, &args);
}

// Sums the columns of `partials`, which has `parts` rows.
void add_up_parts(float* partials, int64_t parts, int64_t cols, float* sums, void* context);

}  // namespace msf::ascend
