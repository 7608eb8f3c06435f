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
constexpr int32_t kQueryTile = 64, kKeyTile = 128, kGradKeyTile = 64;

// They pass matrices to each other through global memory: up to four kinds, for two steps.
constexpr int64_t kSlotBytes = kQueryTile * kKeyTile * 4, kExchangeBytes = 8 * kSlotBytes;

}  // namespace msf::ascend
