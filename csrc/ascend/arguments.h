// What the host passes to each kernel, by value, and the sizes that both sides agree on.
//
// CANN's build copies these structs as text into the stubs that it generates. So they are global,
// have no methods, and hold only fundamental types and each other. An address of 0 is an absent
// one.
#pragma once

#include <cstdint>

struct MsfSpan {
  uint64_t address;
  int64_t dtype;
};

// `count` units of work, dealt to `cores` cores in runs: `each` to all, and one more to the first
// few.
struct MsfSplit {
  int64_t count;
  int64_t cores;
  int64_t each;
};

// The addresses of settings.
struct MsfNumber {
  uint64_t address;
};

struct MsfInteger {
  uint64_t address;
};

struct MsfPerTensor {
  uint64_t address;
  int64_t stride;
};

// Of one entry of a list. Tiles are numbered across the whole list.
struct MsfExtent {
  int64_t numel;
  int64_t first_tile;
};

// As many entries as fit, each with `width` neighbouring spans.
struct MsfBatch {
  MsfSpan spans[96];
  MsfExtent extents[32];
  int64_t width;
  int64_t count;
  int64_t first_tensor;
  MsfSplit tiles;
};

// For each operand in turn, a sum of squares for each of the list's `tiles` tiles.
struct MsfSquares {
  MsfSpan sums;
  int64_t tiles;
};

struct MsfCopy {
  MsfBatch batch;
  MsfNumber condition;
};

struct MsfEma {
  MsfBatch batch;
  MsfNumber rate;
};

struct MsfLarsSettings {
  MsfPerTensor adapt;
  MsfPerTensor lr;
  MsfPerTensor weight_decay;
  MsfNumber momentum;
  MsfNumber dampening;
  MsfNumber coefficient;
  MsfNumber epsilon;
  MsfNumber loss_scale;
  MsfInteger flags;
};

struct MsfLars {
  MsfBatch batch;
  MsfLarsSettings settings;
  MsfSquares squares;
};

struct MsfStepSettings {
  MsfPerTensor lr;
  MsfPerTensor weight_decay;
  MsfPerTensor decoupled_decay;
  MsfPerTensor rate1;
  MsfPerTensor rate2;
  MsfPerTensor epsilon;
  MsfPerTensor adapt;
  MsfNumber grad_scale;
  MsfNumber is_taken;
  MsfNumber ema_rate;
  MsfNumber step;
  MsfNumber gain;
  MsfNumber momentum;
  MsfNumber dampening;
  MsfNumber coefficient;
  MsfInteger flags;
};

struct MsfStep {
  MsfBatch batch;
  MsfStepSettings settings;
  MsfSquares squares;
};

struct MsfSumSquares {
  MsfBatch batch;
  MsfSquares squares;
};

struct MsfGlobalNorm {
  MsfSquares squares;
  MsfSpan norm;
};

struct MsfClip {
  MsfBatch batch;
  MsfNumber norm;
  MsfNumber clip_norm;
};

struct MsfColumnSums {
  MsfSpan partials;
  MsfSpan sums;
  int64_t parts;
  int64_t cols;
  MsfSplit strips;
};

struct MsfLayerNorm {
  MsfSpan x;
  MsfSpan residual;
  MsfSpan weight;
  MsfSpan bias;
  MsfSpan y;
  MsfSpan sum;
  uint64_t eps;
  int64_t cols;
  MsfSplit rows;
};

struct MsfLayerNormGrad {
  MsfSpan x;
  MsfSpan dy;
  MsfSpan dsum;
  MsfSpan weight;
  MsfSpan dx;
  MsfSpan weight_partials;
  MsfSpan bias_partials;
  uint64_t eps;
  int64_t cols;
  MsfSplit rows;
};

// The last row may be short: without a bias, the tensor is cut into rows of one tile.
struct MsfGelu {
  MsfSpan x;
  MsfSpan bias;
  MsfSpan dy;
  MsfSpan result;
  MsfSpan partials;
  uint64_t use_tanh;
  int64_t numel;
  int64_t cols;
  MsfSplit rows;
};

namespace msf::ascend {

constexpr int32_t kTile = 4096;  // Floats that a vector core computes on at once.
constexpr int32_t kStrip = 256;  // Columns, when partial sums are added up.

}  // namespace msf::ascend
