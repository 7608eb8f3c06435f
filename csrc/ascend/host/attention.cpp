#include "core/attention.h"
#include "aclrtlaunch_msf_attention.h"
#include "aclrtlaunch_msf_attention_deltas.h"
#include "aclrtlaunch_msf_attention_key_grad.h"
#include "aclrtlaunch_msf_attention_query_grad.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

namespace msf::ascend {
namespace {

MsfMatrices matrices(const Matrices& m) { return {of(m.span), m.batch, m.head, m.row, m.col}; }

MsfAttention attention_arguments(const Attention& p, void* context) {
  require_accepted(p);
  require(std::max({p.q.row, p.k.row, p.mask.row}) < (1 << 30), "a row",
          "is too far from the next");
  require(context && static_cast<Context*>(context)->exchange, "the call",
          "has no exchange memory");
  MsfAttention args{};
  args.q = matrices(p.q), args.k = matrices(p.k), args.v = matrices(p.v),
  args.out = matrices(p.out);
  args.mask = matrices(p.mask), args.stats = of(p.stats);
  args.exchange = address(static_cast<Context*>(context)->exchange);
  args.given_scale = address(p.given_scale), args.causal = address(p.causal);
  args.heads = p.heads, args.kv_heads = p.kv_heads, args.head_size = p.head_size;
  args.queries = p.queries, args.keys = p.keys;
  return args;
}

// Over `heads` matrices of `length` rows, in tiles of `tile`.
void launch_over(Stub<MsfAttention> stub, void* context, MsfAttention args, int64_t heads,
                 int64_t length, int64_t tile, int cores) {
  args.tiles = split(heads * ceil_div(length, tile), cores);
  if (args.tiles.count > 0) launch(stub, args.tiles.cores, context, args);
}

}  // namespace
}  // namespace msf::ascend

const char* msf::backend::refusal(const AttentionKind& kind) {
  const bool has_size = kind.head_size == 64 || kind.head_size == 128;
  if (kind.dtype != DType::F32 && has_size && !kind.has_bias) return nullptr;
  return "Ascend attention needs 16-bit inputs, a fixed head size of 64 or 128, and no bias";
}

void msf::backend::run(const Attention& p, void* context) {
  using namespace ascend;
  launch_over(aclrtlaunch_msf_attention, context, attention_arguments(p, context),
              p.batch * p.heads, p.queries, kQueryTile, cube_cores());
}

void msf::backend::run(const AttentionGrad& p, void* context) {
  using namespace ascend;
  const int64_t heads = p.batch * p.heads;
  MsfAttention args = attention_arguments(p, context);
  args.dout = matrices(p.dout), args.dq = matrices(p.dq), args.dk = matrices(p.dk),
  args.dv = matrices(p.dv);
  args.deltas = of(p.scratch.workspace(heads * p.queries));
  launch_over(aclrtlaunch_msf_attention_deltas, context, args, heads, p.queries, kOwnQueries,
              vector_cores());
  launch_over(aclrtlaunch_msf_attention_query_grad, context, args, heads, p.queries, kQueryTile,
              cube_cores());
  launch_over(aclrtlaunch_msf_attention_key_grad, context, args, p.batch * p.kv_heads, p.keys,
              kGradKeyTile, cube_cores());
}

int64_t msf::backend::attention_grad_workspace(int64_t query_rows) { return query_rows; }

MSF_ATTENTION_ENTRY_POINTS(Attention)
MSF_ATTENTION_ENTRY_POINTS(AttentionGrad)
MSF_ATTENTION_REFUSALS()

// The glue gives the exchange memory of Context to an entry point that has this symbol beside it.
#define MSF_NEEDS_EXCHANGE(Problem)               \
  MSF_EXPORT void Problem##BHSDNeedsExchange() {} \
  MSF_EXPORT void Problem##BSHDNeedsExchange() {} \
  MSF_EXPORT void Problem##SBHDNeedsExchange() {}

MSF_NEEDS_EXCHANGE(Attention)
MSF_NEEDS_EXCHANGE(AttentionGrad)
