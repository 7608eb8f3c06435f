#include "ascend/kernels/row_passes.h"

namespace msf::ascend {

class LayerNormForward : RowPasses {
 public:
  __aicore__ inline LayerNormForward(TPipe& pipe, const MsfLayerNorm& args)
      : RowPasses(pipe, args.x, args.residual, args.cols, args.eps, kCapacity) {
    const Floats weight = allocate_row(), bias = allocate_row();
    const Share share = share_of(args.rows, GetBlockIdx());
    for (int64_t row = share.begin; row < share.end; row += most_rows_) {
      measure(share, row, args.sum);
      for (int64_t col = 0; col < cols_; col += kTile) {
        const RowTile z = normalized(col);
        const RowOperand gain = shared(weight, args.weight, col, 1);
        store(args.y, col, z.times_plus(gain, shared(bias, args.bias, col, 0)));
      }
    }
  }

 private:
  static constexpr int32_t kCapacity = 2 * kTile;  // The most that 16-bit values bring at once.
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_layer_norm(MsfLayerNorm args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LayerNormForward run(pipe, args);
}
