#include "core/attention.h"

namespace msf {
namespace {

Matrices in_layout(Span span, const Tensor& t, Layout layout) {
  const int64_t* d = t.dims;
  const int64_t strides[] = {d[1] * d[2] * d[3], d[2] * d[3], d[3]};
  return {span, strides[layout.batch], strides[layout.head], strides[layout.sequence], 1};
}

Matrices like_in_layout(const Tensor& t, const Tensor& model, Layout layout, const char* name) {
  return in_layout(like(t, model, name), model, layout);
}

Matrices over_scores(const Tensor& t, const Attention& p, const char* name) {
  if (!t.present()) return {};
  const char* rule = "must broadcast to (batch, heads, queries, keys)";
  require(t.rank <= 4, name, rule);
  const int64_t full[] = {p.batch, p.heads, p.queries, p.keys};
  int64_t strides[4] = {}, stride = 1;
  for (int axis = 3, own = t.rank - 1; own >= 0; --axis, --own) {
    require(t.dims[own] == 1 || t.dims[own] == full[axis], name, rule);
    if (t.dims[own] != 1) strides[axis] = stride;
    stride *= t.dims[own];
  }
  return {t.span, strides[0], strides[1], strides[2], strides[3]};
}

// What the three ops share. They differ in where they list these arguments.
struct Operands {
  const Tensor &q, &k, &v, &out, &stats, &mask, &bias, &scale, &causal;
};

void fill(Attention& p, const Operands& a, Layout layout) {
  require(a.q.rank == 4, "query", "must have 4 dimensions");
  require(a.k.rank == 4, "key", "must have 4 dimensions");
  p.batch = a.q.dims[layout.batch];
  p.heads = a.q.dims[layout.head];
  p.queries = a.q.dims[layout.sequence];
  p.head_size = a.q.dims[3];
  p.kv_heads = a.k.dims[layout.head];
  p.keys = a.k.dims[layout.sequence];
  require(p.head_size > 0, "query", "must have a head size of at least 1");
  require(a.k.dims[layout.batch] == p.batch && a.k.dims[3] == p.head_size, "key",
          "must have the batch and head size of query");
  require(p.kv_heads > 0 && p.heads > 0 && p.heads % p.kv_heads == 0, "key",
          "must have a number of heads that divides query's");
  require(a.k.span.dtype == a.q.span.dtype, "key", "must have the dtype of query");
  require(!a.mask.present() || a.mask.span.dtype == DType::Bool, "mask", "must be bool");
  if (a.bias.present()) floats(a.bias, "bias");

  p.q = in_layout(floats(a.q, "query"), a.q, layout);
  p.k = in_layout(a.k.span, a.k, layout);
  p.v = like_in_layout(a.v, a.k, layout, "value");
  p.out = like_in_layout(a.out, a.q, layout, "output");
  p.mask = over_scores(a.mask, p, "mask");
  p.bias = over_scores(a.bias, p, "bias");
  p.stats = float32s(a.stats, 2 * a.q.rows(), "stats");
  p.given_scale = a.scale.present() ? number(a.scale, "scale") : nullptr;
  p.causal = integer(a.causal, "causal");
}

}  // namespace

Attention parse_attention(const Args& a, Layout layout) {
  require_count(a, 9);
  Attention p;
  fill(p, {a[0], a[1], a[2], a[7], a[8], a[3], a[4], a[5], a[6]}, layout);
  return p;
}

AttentionGrad parse_attention_grad(const Args& a, Layout layout) {
  require_count(a, 14);
  AttentionGrad p;
  fill(p, {a[0], a[1], a[2], a[3], a[4], a[6], a[7], a[8], a[9]}, layout);
  p.dout = like_in_layout(a[5], a[0], layout, "the output's gradient");
  p.dq = like_in_layout(a[10], a[0], layout, "output");
  p.dk = like_in_layout(a[11], a[1], layout, "output");
  p.dv = like_in_layout(a[12], a[1], layout, "output");
  p.scratch = a[13];
  return p;
}

AttentionBiasGrad parse_attention_bias_grad(const Args& a, Layout layout) {
  require_count(a, 11);
  AttentionBiasGrad p;
  floats(a[6], "bias");
  fill(p, {a[0], a[1], a[2], a[3], a[4], a[7], a[6], a[8], a[9]}, layout);
  p.dout = like_in_layout(a[5], a[0], layout, "the output's gradient");
  p.dbias = p.bias;
  p.dbias.span = like(a[10], a[6], "output");
  p.bias_numel = a[6].numel();
  return p;
}

}  // namespace msf
