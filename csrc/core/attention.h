// Attention<layout>(q, k, v, mask?, bias?, scale?, causal) -> out, stats
// AttentionGrad<layout>(q, k, v, out, stats, dout, mask?, bias?, scale?, causal)
//     -> dq, dk, dv, workspace
// AttentionBiasGrad<layout>(q, k, v, out, stats, dout, bias, mask?, scale?, causal) -> dbias
//
// The bias gradient is an op of its own so that a graph drops it when the bias is a constant mask.
#pragma once

#include <cmath>

#include "core/options.h"
#include "core/tensor.h"

namespace msf {

// Which of the first three axes holds what. The last one is always the head size.
struct Layout {
  int batch, head, sequence;
};
constexpr Layout kBHSD{0, 1, 2}, kBSHD{0, 2, 1}, kSBHD{1, 2, 0};

// A matrix per batch and head. Strides count elements, and are 0 along a broadcast axis.
struct Matrices {
  Span span;
  int64_t batch, head, row, col;

  MSF_INLINE explicit operator bool() const { return static_cast<bool>(span); }
  MSF_INLINE int64_t offset(int64_t b, int64_t h, int64_t i, int64_t j = 0) const {
    return b * batch + h * head + i * row + j * col;
  }
  MSF_INLINE Span at(int64_t b, int64_t h, int64_t i, int64_t j = 0) const {
    return span + offset(b, h, i, j);
  }
};

struct Attention {
  int64_t batch, heads, kv_heads, queries, keys, head_size;
  Matrices q, k, v, mask, bias, out;
  // [batch][head][2][queries]: each row's largest score, then 1 / sum(exp(score - largest)), which
  // is 0 for a row with no key. One log-sum-exp would lose the sum beside a bias such as -1e9.
  float* stats;
  const float* given_scale;
  const int64_t* causal;

  MSF_INLINE int64_t group() const { return heads / kv_heads; }
  MSF_INLINE float* row_max(int64_t b, int64_t h) const {
    return stats + (b * heads + h) * 2 * queries;
  }
  MSF_INLINE float* row_norm(int64_t b, int64_t h) const { return row_max(b, h) + queries; }

  // These two read scalars, so on a GPU only a kernel may call them.
  MSF_INLINE float scale() const {
    return given_scale ? *given_scale : 1 / sqrtf(static_cast<float>(head_size));
  }
  // Query i sees key j when j <= i + diagonal().
  MSF_INLINE int64_t diagonal() const {
    return *causal == kTopLeft ? 0 : *causal == kBottomRight ? keys - queries : keys;
  }
};

struct AttentionGrad : Attention {
  Matrices dout, dq, dk, dv;
  Tensor scratch;
};

struct AttentionBiasGrad : Attention {
  Matrices dout, dbias;  // dbias has the strides of bias.
  int64_t bias_numel;
};

Attention parse_attention(const Args& args, Layout layout);
AttentionGrad parse_attention_grad(const Args& args, Layout layout);
AttentionBiasGrad parse_attention_bias_grad(const Args& args, Layout layout);

inline Shape attention_stats_shape(const Shape& query) {
  return query.size() == 4 ? Shape{query[0], query[1], query[2], 2} : Shape{-1, -1, -1, 2};
}

}  // namespace msf
