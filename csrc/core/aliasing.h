// Which tensors of an update may share memory. mindspore_fused/_runtime/targets.py has the same
// rule.
#pragma once

#include "core/arguments.h"

namespace msf {

// A target may share memory with no other target, and with a source only by being exactly the
// source at its own index: each element is read before it is written. Any other overlap would make
// the result depend on the order in which threads get to it.
void require_no_aliasing(std::initializer_list<List> targets, const List& sources);

}  // namespace msf
