// What arguments.h is to the other kernels, and under the same rules.
#pragma once

#include "ascend/arguments.h"

struct MsfMatrices {
  MsfSpan span;
  int64_t batch;
  int64_t head;
  int64_t row;
  int64_t col;
};

struct MsfAttention {
  MsfMatrices q;
  MsfMatrices k;
  MsfMatrices v;
  MsfMatrices mask;
  MsfMatrices out;
  MsfMatrices dout;
  MsfMatrices dq;
  MsfMatrices dk;
  MsfMatrices dv;
  MsfSpan stats;
  MsfSpan deltas;
  uint64_t exchange;
  uint64_t given_scale;
  uint64_t causal;
  int64_t heads;
  int64_t kv_heads;
  int64_t queries;
  int64_t keys;
  int64_t head_size;
  MsfSplit tiles;
};

namespace msf::ascend {

// A cube core takes a tile of the scores, and each of its two vector cores half of the queries.
// With fewer than 128 queries the cube would wait for its right operand to load. Forward pays for
// a partial output at each tile of keys, so those are long. Backward's have to share L0C.
constexpr int32_t kQueryTile = 128, kKeyTile = 512, kGradKeyTile = 64, kLargestHead = 128;
constexpr int32_t kOwnQueries = kQueryTile / 2;

// They pass matrices to each other through global memory. A step has a wide and a narrow one of
// floats, and the same of 16-bit values. Two steps are under way at a time.
constexpr int64_t kWideSlot = kQueryTile * kKeyTile, kNarrowSlot = kQueryTile * kLargestHead;
constexpr int64_t kStepBytes = (kWideSlot + kNarrowSlot) * (4 + 2), kExchangeBytes = 2 * kStepBytes;

}  // namespace msf::ascend
