// Turns each problem into the arguments of its kernels, and launches them.
#include "ascend/context.h"
#include "ascend/tiling.h"
#include "core/backend.h"

namespace msf::ascend {
namespace {

uint64_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
MsfSpan of(Span span) { return {span ? address(span.data) : 0, static_cast<int64_t>(span.dtype)}; }
MsfSpan of(float* floats) { return of({floats, DType::F32}); }
MsfMatrices of(const Matrices& m) { return {of(m.span), m.batch, m.head, m.row, m.col}; }

int vector_cores() { return 2 * cube_cores(); }

template <class Args>
void launch(void (*launcher)(void*, const Args*), void* context, const Args& args) {
  require(context, "the call", "has no context");
  launcher(static_cast<Context*>(context)->stream, &args);
}

template <class Tensor, class Describe>
std::vector<MsfBatch> batches_of(const std::vector<Tensor>& tensors, Describe describe) {
  std::vector<MsfListed> listed(tensors.size());
  std::transform(tensors.begin(), tensors.end(), listed.begin(), describe);
  return batches(listed, vector_cores());
}

int64_t all_tiles(const std::vector<MsfBatch>& list) {
  return list.empty() ? 0 : list.back().tensors[0].first_tile + list.back().tiles.count;
}

void add_up_parts(float* partials, int64_t parts, int64_t cols, float* sums, void* context) {
  if (cols == 0) return;
  const MsfSplit strips = split(ceil_div<int64_t>(cols, kStrip), vector_cores());
  launch(msf_launch_column_sums, context, {of(partials), of(sums), parts, cols, strips});
}

template <class Problem>
MsfGelu gelu_arguments(const Problem& p, Span result) {
  const int64_t numel = p.rows * p.cols, cols = p.bias ? p.cols : kTile;
  const MsfSplit rows = split(numel ? ceil_div(numel, cols) : 0, vector_cores());
  return {of(p.x), of(p.bias), {}, of(result), {}, address(p.use_tanh), numel, cols, rows};
}

MsfAttention attention_arguments(const Attention& p, void* context) {
  require(p.q.span.dtype != DType::F32, "query", "must be float16 or bfloat16");
  require(p.head_size == 64 || p.head_size == 128, "query", "must have a head size of 64 or 128");
  require(!p.bias, "bias", "is not supported");
  require(std::max({p.q.row, p.k.row, p.mask.row}) < (1 << 30), "a row",
          "is too far from the next");
  require(context && static_cast<Context*>(context)->exchange, "the call",
          "has no exchange memory");
  MsfAttention args{};
  args.q = of(p.q), args.k = of(p.k), args.v = of(p.v), args.out = of(p.out);
  args.mask = of(p.mask), args.stats = of(p.stats);
  args.exchange = address(static_cast<Context*>(context)->exchange);
  args.given_scale = address(p.given_scale), args.causal = address(p.causal);
  args.heads = p.heads, args.kv_heads = p.kv_heads, args.head_size = p.head_size;
  args.queries = p.queries, args.keys = p.keys;
  return args;
}

// Over `heads` matrices of `length` rows, in tiles of `tile`.
void launch_over(void (*launcher)(void*, const MsfAttention*), void* context, MsfAttention args,
                 int64_t heads, int64_t length, int64_t tile, int cores) {
  args.tiles = split(heads * ceil_div(length, tile), cores);
  if (args.tiles.count > 0) launch(launcher, context, args);
}

}  // namespace
}  // namespace msf::ascend

namespace msf::backend {

using namespace ascend;

void run(const EmaUpdate& p, void* context) {
  const auto describe = [](const EmaTensor& t) {
    return MsfListed{of(t.shadow), of(t.param), {}, t.numel, 0};
  };
  for (const MsfBatch& batch : batches_of(p.tensors, describe)) {
    launch(msf_launch_ema, context, {batch, address(p.rate)});
  }
}

// Two launches, because a barrier across cores can deadlock beside another stream.
void run(const Lars& p, void* context) {
  const auto list = batches_of(p.tensors, [](const LarsTensor& t) {
    return MsfListed{of(t.weight), of(t.grad), of(t.result), t.numel, 0};
  });
  float* squares = workspace(p.scratch, 2 * all_tiles(list));
  const LarsSettings& s = p.settings;
  for (const MsfBatch& batch : list) {
    // clang-format off
    const MsfLars args{
        batch,
        address(s.adapt.values), address(s.lr.values), address(s.weight_decay.values),
        s.adapt.stride, s.lr.stride, s.weight_decay.stride,
        address(s.momentum), address(s.dampening), address(s.coefficient), address(s.epsilon),
        address(s.loss_scale), address(s.flags), p.scale_only,
        of(squares), of(squares + all_tiles(list))};
    // clang-format on
    launch(msf_launch_lars_squares, context, args);
    launch(msf_launch_lars_update, context, args);
  }
}

void run(const ClipByGlobalNorm& p, void* context) {
  const auto list = batches_of(
      p.tensors, [](const ClipTensor& t) { return MsfListed{of(t.x), of(t.y), {}, t.numel, 0}; });
  const MsfSpan squares = of(workspace(p.scratch, all_tiles(list)));
  for (const auto launcher : {msf_launch_clip_squares, msf_launch_clip_scale}) {
    for (const MsfBatch& batch : list) {
      launch(launcher, context, {batch, address(p.clip_norm), squares, all_tiles(list)});
    }
  }
}

void run(const LayerNorm& p, void* context) {
  if (p.rows == 0 || p.cols == 0) return;
  launch(msf_launch_layer_norm, context,
         {of(p.x), of(p.residual), of(p.weight), of(p.bias), of(p.y), of(p.sum), address(p.eps),
          p.cols, split(p.rows, vector_cores())});
}

void run(const LayerNormGrad& p, void* context) {
  const MsfSplit rows = split(p.cols ? p.rows : 0, vector_cores());
  float* weight_partials = workspace(p.scratch, 2 * rows.cores * p.cols);
  float* bias_partials = weight_partials + rows.cores * p.cols;
  if (rows.count > 0) {
    launch(msf_launch_layer_norm_grad, context,
           {of(p.x), of(p.dy), of(p.dsum), of(p.weight), of(p.dx), of(weight_partials),
            of(bias_partials), address(p.eps), p.cols, rows});
  }
  add_up_parts(weight_partials, rows.cores, p.cols, p.dweight, context);
  add_up_parts(bias_partials, rows.cores, p.cols, p.dbias, context);
}

void run(const Gelu& p, void* context) {
  const MsfGelu args = gelu_arguments(p, p.y);
  if (args.numel > 0) launch(msf_launch_gelu, context, args);
}

void run(const GeluGrad& p, void* context) {
  MsfGelu args = gelu_arguments(p, p.dx);
  float* partials = p.bias ? workspace(p.scratch, args.rows.cores * p.cols) : nullptr;
  args.dy = of(p.dy), args.partials = of(partials);
  if (args.numel > 0) launch(msf_launch_gelu, context, args);
  if (p.bias) add_up_parts(partials, args.rows.cores, p.cols, p.dbias, context);
}

void run(const Attention& p, void* context) {
  launch_over(msf_launch_attention, context, attention_arguments(p, context), p.batch * p.heads,
              p.queries, kQueryTile, cube_cores());
}

void run(const AttentionGrad& p, void* context) {
  const int64_t heads = p.batch * p.heads;
  MsfAttention args = attention_arguments(p, context);
  args.dout = of(p.dout), args.dq = of(p.dq), args.dk = of(p.dk), args.dv = of(p.dv);
  args.deltas = of(workspace(p.scratch, heads * p.queries));
  launch_over(msf_launch_attention_deltas, context, args, heads, p.queries, kQueryTile / 2,
              vector_cores());
  launch_over(msf_launch_attention_query_grad, context, args, heads, p.queries, kQueryTile,
              cube_cores());
  launch_over(msf_launch_attention_key_grad, context, args, p.batch * p.kv_heads, p.keys,
              kGradKeyTile, cube_cores());
}

void run(const AttentionBiasGrad&, void*) { require(false, "bias", "is not supported"); }

int64_t norms_workspace(const std::vector<int64_t>& numels) {
  int64_t floats = 0;
  for (int64_t numel : numels) floats += 2 * tile_count(numel);
  return floats;
}

int64_t column_sums_workspace(int64_t rows, int64_t cols) {
  return std::min<int64_t>(rows, 2 * kMostCubeCores) * cols;
}

int64_t attention_grad_workspace(int64_t query_rows) { return query_rows; }

}  // namespace msf::backend
