// The matrix product behind Dense and its gradients: packed, blocked for the caches, and threaded.
#pragma once

#include <functional>

#include "cpu/pack.h"

namespace msf::cpu {

// Gets each block of finished sums once, on any thread, while that block is in the nearest cache.
using Epilogue = std::function<void(Range rows, Range cols, Rows<const float> sums)>;

// sums[i][j] = a's line i . b's line j. The order of the additions depends on the shapes alone.
void gemm(Factors factors, const Operand& a, const Operand& b, const Epilogue& finish);

}  // namespace msf::cpu
