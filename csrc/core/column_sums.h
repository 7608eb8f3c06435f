// The workspace of an op that sums over the rows of a matrix, as a parameter's gradient does.
#pragma once

#include "core/shape.h"

namespace msf {

namespace backend {
int64_t column_sums_workspace(int64_t rows, int64_t cols);  // In floats, for each sum.
}

inline Shape column_sums_workspace_shape(const Shape& matrix, int sums) {
  if (!is_known(matrix)) return {-1};
  return workspace_shape(sums *
                         backend::column_sums_workspace(row_count(matrix), last_dim(matrix)));
}

}  // namespace msf
