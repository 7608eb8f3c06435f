#include "core/multi_tensor.h"

// A few doubles per chunk live on the heap.
int64_t msf::backend::norms_workspace(const std::vector<int64_t>&) { return 0; }
