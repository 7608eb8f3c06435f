// out = softmax(query @ key.T * scale + bias) @ value, over the keys that are not blocked.
//
// The bias gradient is an op of its own so that a graph drops it when the bias is a constant mask.
#pragma once

#include <cmath>
#include <optional>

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

// Which keys the queries of one batch item may see: query i sees key j < keys when
// lowest <= j - i <= highest.
template <class Int>
struct Band {
  Int keys, lowest, highest;

  MSF_INLINE Int first_key(Int query) const { return clamped(query + lowest); }
  MSF_INLINE Int end_key(Int query) const { return clamped(query + highest + 1); }

 private:
  MSF_INLINE Int clamped(Int key) const { return key < 0 ? 0 : key < keys ? key : keys; }
};

struct Attention {
  int64_t batch, heads, kv_heads, queries, keys, head_size;
  Matrices q, k, v, mask, bias, out;
  // [batch][head][2][queries]: each row's largest score, then 1 / sum(exp(score - largest)), which
  // is 0 for a row with no key. One log-sum-exp would lose the sum beside a bias such as -1e9.
  float* stats;
  const float* given_scale;
  const int64_t *causal, *window;
  Span key_lengths;
  Tensor scratch{};
  bool is_narrow = false;  // Whether each product rounds its factors to bfloat16.

  // Without a layout it reads the arguments of a Ranged entry point.
  Attention(Arguments& args, std::optional<Layout> layout);
  static Shapes output_shapes(InputShapes in);

  MSF_INLINE int64_t group() const { return heads / kv_heads; }
  MSF_INLINE float* row_max(int64_t b, int64_t h) const {
    return stats + (b * heads + h) * 2 * queries;
  }
  MSF_INLINE float* row_norm(int64_t b, int64_t h) const { return row_max(b, h) + queries; }

  // A few queries would leave most of a tile empty, so they get a kernel of their own.
  bool is_decoding() const { return queries > 0 && queries <= 8 && keys >= 16; }

  // The rest read the arguments' values, so on a GPU only a kernel may call them.
  MSF_INLINE float scale() const {
    return given_scale ? *given_scale : 1 / sqrtf(static_cast<float>(head_size));
  }
  MSF_INLINE int64_t given_length(int64_t b) const {
    if (!key_lengths) return keys;
    return key_lengths.dtype == DType::I32 ? key_lengths.as<int32_t>()[b]
                                           : key_lengths.as<int64_t>()[b];
  }
  MSF_INLINE bool has_valid_length(int64_t b) const {
    return given_length(b) >= 0 && given_length(b) <= keys;
  }
  template <class Int = int64_t>
  MSF_INLINE Band<Int> band(int64_t b) const {
    const Int length = has_valid_length(b) ? given_length(b) : keys, all_before = -queries;
    if (*causal != kTopLeft && *causal != kBottomRight) return {length, all_before, length};
    const Int diagonal = *causal == kTopLeft ? 0 : length - queries;
    const bool is_limited = window && *window > 0 && *window <= diagonal + queries;
    return {length, is_limited ? Int(diagonal + 1 - *window) : all_before, diagonal};
  }

 protected:
  Attention() = default;
};

namespace backend {
// In floats.
int64_t attention_workspace(int64_t query_rows, int64_t head_size);
int64_t attention_grad_workspace(int64_t query_rows);
}  // namespace backend

struct AttentionGrad : Attention {
  Matrices dout, dq, dk, dv;

  AttentionGrad(Arguments& args, std::optional<Layout> layout);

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

  AttentionBiasGrad(Arguments& args, std::optional<Layout> layout);
  static Shape output_shapes(InputShapes in);
};

// The released entry points keep their arguments. These take key_lengths, window and the layout
// after them, and so three serve all layouts.
template <class Problem>
struct Ranged : Problem {
  explicit Ranged(Arguments& args) : Problem(args, std::nullopt) {}
};
using RangedAttentionGrad = Ranged<AttentionGrad>;
using RangedAttentionBiasGrad = Ranged<AttentionBiasGrad>;

// Its workspace holds a GPU's partial results of decoding.
struct RangedAttention : Ranged<Attention> {
  using Ranged::Ranged;

  static Shapes output_shapes(InputShapes in) {
    Shapes shapes = Attention::output_shapes(in);
    const Shape query = shapes.front();
    shapes.push_back(is_known(query) ? workspace_shape(backend::attention_workspace(
                                           row_count(query), last_dim(query)))
                                     : Shape{-1});
    return shapes;
  }
};

template <class Problem>
struct Narrow : Problem {
  explicit Narrow(Arguments& args) : Problem(args) { this->is_narrow = true; }
};
using NarrowAttention = Narrow<RangedAttention>;
using NarrowAttentionGrad = Narrow<RangedAttentionGrad>;
using NarrowAttentionBiasGrad = Narrow<RangedAttentionBiasGrad>;

// Notes into how many parts a decoding kernel has split the keys. DecodedParts() exports the total,
// which lets a test prove that such a kernel ran.
void count_decoded_parts(int64_t parts);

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
