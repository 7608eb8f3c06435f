#include "core/column_sums.h"
#include "aclrtlaunch_msf_column_sums.h"
#include "ascend/host/launch.h"

void msf::ascend::add_up_parts(float* partials, int64_t parts, int64_t cols, Span sums,
                               void* context) {
  if (cols == 0) return;
  const MsfSplit strips = split(ceil_div<int64_t>(cols, kStrip), vector_cores());
  launch(aclrtlaunch_msf_column_sums, strips.cores, context,
         {of(partials), of(sums), parts, cols, strips});
}

int64_t msf::backend::column_sums_workspace(int64_t rows, int64_t cols) {
  return std::min<int64_t>(rows, 2 * ascend::kMostCubeCores) * cols;
}
