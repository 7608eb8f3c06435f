#include "cpu/rows.h"

#include "core/column_sums.h"

int64_t msf::backend::column_sums_workspace(int64_t rows, int64_t cols) {
  return cpu::ColumnSums::floats_needed(rows, cols);
}
