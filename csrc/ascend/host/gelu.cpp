#include "core/gelu.h"
#include "aclrtlaunch_msf_gelu.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

namespace msf::ascend {
namespace {

template <class Problem>
MsfGelu gelu_arguments(const Problem& p, Span result) {
  const int64_t numel = p.rows * p.cols, cols = p.bias ? p.cols : kTile;
  const MsfSplit rows = split(numel ? ceil_div(numel, cols) : 0, vector_cores());
  return {of(p.x), of(p.bias), {}, of(result), {}, address(p.use_tanh), numel, cols, rows};
}

}  // namespace
}  // namespace msf::ascend

void msf::backend::run(const Gelu& p, void* context) {
  using namespace ascend;
  const MsfGelu args = gelu_arguments(p, p.y);
  if (args.numel > 0) launch(aclrtlaunch_msf_gelu, args.rows.cores, context, args);
}

void msf::backend::run(const GeluGrad& p, void* context) {
  using namespace ascend;
  MsfGelu args = gelu_arguments(p, p.dx);
  float* partials = p.bias ? p.scratch.workspace(args.rows.cores * p.cols) : nullptr;
  args.dy = of(p.dy), args.partials = of(partials);
  if (args.numel > 0) launch(aclrtlaunch_msf_gelu, args.rows.cores, context, args);
  if (p.bias) add_up_parts(partials, args.rows.cores, p.cols, p.dbias, context);
}

MSF_ENTRY_POINT(Gelu)
MSF_ENTRY_POINT(GeluGrad)
MSF_ENTRY_POINT(BiasGeluGrad)
