// out = softmax(query @ key.T * scale + bias) @ value, over the keys that are not blocked.
//
// The bias gradient is an op of its own so that a graph drops it when the bias is a constant mask.
#pragma once

#include <cmath>

#include "core/arguments.h"
#include "core/options.h"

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
  bool is_narrow = false;  // Whether each product rounds its factors to bfloat16.

  Attention(Arguments& args, Layout layout);
  static Shapes output_shapes(InputShapes in);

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

 protected:
  Attention() = default;
};

namespace backend {
int64_t attention_grad_workspace(int64_t query_rows);  // In floats.
}

struct AttentionGrad : Attention {
  Matrices dout, dq, dk, dv;
  Tensor scratch;

  AttentionGrad(Arguments& args, Layout layout);

  static Shapes output_shapes(InputShapes in) {
    const Shape query = in.next(), key = in.next(), value = in.next();
    if (!is_known(query)) return {query, key, value, {-1}};
    return {query, key, value,
            workspace_shape(backend::attention_grad_workspace(row_count(query)))};
  }
};

struct AttentionBiasGrad : Attention {
  Matrices dout, dbias;  // dbias has the strides of bias.
  int64_t bias_numel;

  AttentionBiasGrad(Arguments& args, Layout layout);
  static Shape output_shapes(InputShapes in);
};

// Entry points of their own, because the released ones keep their arguments.
template <class Problem>
struct Narrow : Problem {
  Narrow(Arguments& args, Layout layout) : Problem(args, layout) { this->is_narrow = true; }
};
using NarrowAttention = Narrow<Attention>;
using NarrowAttentionGrad = Narrow<AttentionGrad>;
using NarrowAttentionBiasGrad = Narrow<AttentionBiasGrad>;

// What a backend may refuse a call for.
struct AttentionKind {
  DType dtype;
  int64_t head_size;  // Negative if a graph does not know it yet.
  bool has_bias;

  explicit AttentionKind(Arguments& args);
  explicit AttentionKind(const Attention& p)
      : dtype(p.q.span.dtype), head_size(p.head_size), has_bias(p.bias) {}
};

namespace backend {
void run(const Attention& problem, void* stream);
void run(const AttentionGrad& problem, void* stream);
void run(const AttentionBiasGrad& problem, void* stream);
const char* refusal(const AttentionKind& kind);
}  // namespace backend

inline void require_accepted(const Attention& p) {
  if (const char* reason = backend::refusal(AttentionKind(p))) throw std::invalid_argument(reason);
}

}  // namespace msf

// The layout is a part of the name, because on a GPU the host cannot read an argument's value.
#define MSF_ATTENTION_ENTRY_POINTS(Problem)                      \
  MSF_ENTRY_POINT_AS(Problem##BHSD, Problem, (args, msf::kBHSD)) \
  MSF_ENTRY_POINT_AS(Problem##BSHD, Problem, (args, msf::kBSHD)) \
  MSF_ENTRY_POINT_AS(Problem##SBHD, Problem, (args, msf::kSBHD))

#define MSF_ATTENTION_REFUSALS()            \
  MSF_REFUSAL(AttentionBHSD, AttentionKind) \
  MSF_REFUSAL(AttentionBSHD, AttentionKind) \
  MSF_REFUSAL(AttentionSBHD, AttentionKind)
