#include "ascend/kernels/row_passes.h"

namespace msf::ascend {

class LayerNormForward : RowPasses {
 public:
  __aicore__ inline LayerNormForward(TPipe& pipe, const MsfLayerNorm& args)
      : RowPasses(pipe, args.x, args.residual, args.cols, args.eps) {
    const Floats weight = core_.allocate(), bias = core_.allocate();
    const Share rows = share_of(args.rows, GetBlockIdx());
    for (int64_t row = rows.begin; row < rows.end; ++row, is_first_row_ = false) {
      measure(row, args.sum);
      for (int64_t col = 0; col < cols_; col += kTile) {
        const Floats y = normalized(col);
        y.times(shared(weight, args.weight, col, 1));
        core_.store(args.y, start_ + col, y.plus(shared(bias, args.bias, col, 0)));
      }
    }
  }
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_layer_norm(MsfLayerNorm args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LayerNormForward run(pipe, args);
}
