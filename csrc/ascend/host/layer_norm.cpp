#include "core/layer_norm.h"
#include "aclrtlaunch_msf_layer_norm.h"
#include "aclrtlaunch_msf_layer_norm_grad.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const LayerNorm& p, void* context) {
  using namespace ascend;
  if (p.rows == 0 || p.cols == 0) return;
  const MsfSplit rows = split(p.rows, vector_cores());
  launch(aclrtlaunch_msf_layer_norm, rows.cores, context,
         {of(p.x), of(p.residual), of(p.weight), of(p.bias), of(p.y), of(p.sum), address(p.eps),
          p.cols, rows});
}

void msf::backend::run(const LayerNormGrad& p, void* context) {
  using namespace ascend;
  const MsfSplit rows = split(p.cols ? p.rows : 0, vector_cores());
  float* weight_partials = p.scratch.workspace(2 * rows.cores * p.cols);
  float* bias_partials = weight_partials + rows.cores * p.cols;
  if (rows.count > 0) {
    launch(aclrtlaunch_msf_layer_norm_grad, rows.cores, context,
           {of(p.x), of(p.dy), of(p.dsum), of(p.weight), of(p.dx), of(weight_partials),
            of(bias_partials), address(p.eps), p.cols, rows});
  }
  add_up_parts(weight_partials, rows.cores, p.cols, p.dweight, context);
  add_up_parts(bias_partials, rows.cores, p.cols, p.dbias, context);
}

MSF_ENTRY_POINT(LayerNorm)
MSF_ENTRY_POINT(ResidualLayerNorm)
MSF_ENTRY_POINT(LayerNormGrad)
MSF_ENTRY_POINT(AffineLayerNormGrad)
