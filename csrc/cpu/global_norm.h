#pragma once

#include "core/multi_tensor.h"

namespace msf::cpu {

// Before it is rounded: the norm of float32 values can be too large for a float32.
double global_norm(const Entries<1>& x);

}  // namespace msf::cpu
