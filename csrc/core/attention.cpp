#include "core/attention.h"

#include "core/entry_point.h"

namespace msf {
namespace {

std::atomic<int64_t> decoded_parts{0};

// A shape gives it, because on a GPU the host cannot read a value.
Layout layout_of(const Tensor& t) {
  constexpr Layout kByLength[] = {kBHSD, kBSHD, kSBHD};
  require(t.span.dtype == DType::I8 && t.numel() >= 1 && t.numel() <= 3, t.name,
          "must hold one, two or three int8s");
  return kByLength[t.numel() - 1];
}

Matrices in_layout(Span span, const Tensor& t, Layout layout) {
  const int64_t* d = t.dims;
  const int64_t strides[] = {d[1] * d[2] * d[3], d[2] * d[3], d[3]};
  return {span, strides[layout.batch], strides[layout.head], strides[layout.sequence], 1};
}

Matrices like_in_layout(const Tensor& t, const Tensor& model, Layout layout) {
  return in_layout(t.like(model), model, layout);
}

Matrices over_scores(const Tensor& t, const Attention& p) {
  if (!t.present()) return {};
  const char* rule = "must broadcast to (batch, heads, queries, keys)";
  require(t.rank <= 4, t.name, rule);
  const int64_t full[] = {p.batch, p.heads, p.queries, p.keys};
  int64_t strides[4] = {}, stride = 1;
  for (int axis = 3, own = t.rank - 1; own >= 0; --axis, --own) {
    require(t.dims[own] == 1 || t.dims[own] == full[axis], t.name, rule);
    if (t.dims[own] != 1) strides[axis] = stride;
    stride *= t.dims[own];
  }
  return {t.span, strides[0], strides[1], strides[2], strides[3]};
}

// What the three entry points share. They differ in where they list these arguments.
struct Shared {
  Tensor query, key, value, out, stats, mask, bias, scale, causal, key_lengths{}, window{};
  Layout layout;

  explicit Shared(Arguments& args)
      : query(args.next("query")), key(args.next("key")), value(args.next("value")) {}

  void read_results(Arguments& args) {
    out = args.next("out");
    stats = args.next("stats");
  }

  void read_mask_and_bias(Arguments& args) {
    mask = args.next("mask");
    bias = args.next("bias");
  }

  void read_options(Arguments& args, std::optional<Layout> named) {
    scale = args.next("scale");
    causal = args.next("causal");
    if (!named) {
      key_lengths = args.next("key_lengths");
      window = args.next("window");
    }
    layout = named ? *named : layout_of(args.next("layout"));
  }
};

Span lengths_of(const Tensor& t, int64_t batch) {
  if (!t.present()) return {};
  require(t.span.dtype == DType::I32 || t.span.dtype == DType::I64, t.name,
          "must be int32 or int64");
  require(t.rank == 1 && t.numel() == batch, t.name, "must have the shape (batch,)");
  return t.span;
}

void fill(Attention& p, const Shared& a) {
  const Layout layout = a.layout;
  require(a.query.rank == 4, "query", "must have 4 dimensions");
  require(a.key.rank == 4, "key", "must have 4 dimensions");
  p.q = in_layout(a.query.floats(), a.query, layout);
  p.batch = a.query.dims[layout.batch];
  p.heads = a.query.dims[layout.head];
  p.queries = a.query.dims[layout.sequence];
  p.head_size = a.query.cols();
  p.kv_heads = a.key.dims[layout.head];
  p.keys = a.key.dims[layout.sequence];
  require(p.head_size > 0, "query", "must have a head size of at least 1");
  require(a.key.dims[layout.batch] == p.batch && a.key.cols() == p.head_size, "key",
          "must have the batch and head size of query");
  require(p.kv_heads > 0 && p.heads > 0 && p.heads % p.kv_heads == 0, "key",
          "must have a number of heads that divides query's");
  require(a.key.span.dtype == a.query.span.dtype, "key", "must have the dtype of query");
  require(!a.mask.present() || a.mask.span.dtype == DType::Bool, "mask", "must be bool");
  if (a.bias.present()) a.bias.floats();

  p.k = in_layout(a.key.span, a.key, layout);
  p.v = like_in_layout(a.value, a.key, layout);
  p.out = like_in_layout(a.out, a.query, layout);
  p.mask = over_scores(a.mask, p);
  p.bias = over_scores(a.bias, p);
  p.stats = a.stats.float32s(2 * a.query.rows());
  p.given_scale = a.scale.present() ? a.scale.number() : nullptr;
  p.causal = a.causal.integer();
  p.key_lengths = lengths_of(a.key_lengths, p.batch);
  p.window = a.window.present() ? a.window.integer() : nullptr;
}

}  // namespace

Attention::Attention(Arguments& args, std::optional<Layout> layout) {
  Shared shared(args);
  shared.read_mask_and_bias(args);
  shared.read_options(args, layout);
  shared.read_results(args);
  fill(*this, shared);
  if (!layout) scratch = args.next("workspace");
}

Shapes Attention::output_shapes(InputShapes in) {
  const Shape query = in.next();
  Shape stats = query.size() == 4 ? query : Shape(4, -1);
  stats.back() = 2;
  return {query, stats};
}

AttentionKind::AttentionKind(Arguments& args) {
  Shared shared(args);
  shared.read_mask_and_bias(args);
  dtype = shared.query.span.dtype;
  head_size = shared.query.cols();
  has_bias = shared.bias.present();
}

AttentionGrad::AttentionGrad(Arguments& args, std::optional<Layout> layout) {
  Shared shared(args);
  shared.read_results(args);
  const Tensor& given_dout = args.next("dout");
  shared.read_mask_and_bias(args);
  shared.read_options(args, layout);
  fill(*this, shared);
  dout = like_in_layout(given_dout, shared.query, shared.layout);
  dq = like_in_layout(args.next("dquery"), shared.query, shared.layout);
  dk = like_in_layout(args.next("dkey"), shared.key, shared.layout);
  dv = like_in_layout(args.next("dvalue"), shared.key, shared.layout);
  scratch = args.next("workspace");
}

// The bias decides the output's shape, so here it comes before the mask, which may be absent.
AttentionBiasGrad::AttentionBiasGrad(Arguments& args, std::optional<Layout> layout) {
  Shared shared(args);
  shared.read_results(args);
  const Tensor& given_dout = args.next("dout");
  shared.bias = args.next("bias");
  shared.mask = args.next("mask");
  shared.read_options(args, layout);
  shared.bias.floats();
  fill(*this, shared);
  dout = like_in_layout(given_dout, shared.query, shared.layout);
  dbias = bias;
  dbias.span = args.next("dbias").like(shared.bias);
  bias_numel = shared.bias.numel();
}

Shape AttentionBiasGrad::output_shapes(InputShapes in) {
  in.skip({"query", "key", "value", "out", "stats", "dout"});
  return in.next();
}

void count_decoded_parts(int64_t parts) { decoded_parts += parts; }

MSF_EXPORT int64_t DecodedParts() { return decoded_parts; }

}  // namespace msf
