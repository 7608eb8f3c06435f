#include "ascend/kernels/row_passes.h"

namespace msf::ascend {

// Each core leaves one row of partial sums for the weight, and one for the bias.
class LayerNormBackward : RowPasses {
 public:
  __aicore__ inline LayerNormBackward(TPipe& pipe, const MsfLayerNormGrad& args)
      : RowPasses(pipe, args.x, {0, 0}, args.cols, args.eps),
        args_(args),
        grad_(core_.allocate()),
        weight_(core_.allocate()),
        weight_sums_(core_.allocate()),
        bias_sums_(core_.allocate()) {
    const Share rows = share_of(args.rows, GetBlockIdx());
    for (int64_t row = rows.begin; row < rows.end; ++row, is_first_row_ = false) {
      is_last_row_ = row + 1 == rows.end;
      measure(row, {0, 0});
      process_row();
    }
  }

 private:
  __aicore__ inline void process_row() {
    if (is_wide_) order<HardEvent::MTE3_MTE2>();  // The last row's partial sums are read back.
    float shift = 0, slope = 0;  // Sums of g = dy * weight, and of g times the normalised input.
    for (int64_t col = 0; col < cols_; col += kTile) {
      const Floats z = normalized(col), dy = core_.load(part(grad_, col), args_.dy, start_ + col);
      accumulate(bias_sums_, args_.bias_partials, col, dy);
      accumulate(weight_sums_, args_.weight_partials, col, part(scratch_, col).mul(dy, z));
      shift += total(dy.times(shared(weight_, args_.weight, col, 1)));
      slope += total(part(scratch_, col).mul(dy, z));
    }
    for (int64_t col = 0; col < cols_; col += kTile) {
      const Floats z = normalized(col), g = part(grad_, col);
      if (is_wide_)
        core_.load(g, args_.dy, start_ + col).times(shared(weight_, args_.weight, col, 1));
      g.plus(-average(shift)).plus(z, -average(slope)).times(inverse_std_);
      if (args_.dsum.address) g.plus(core_.load(part(scratch_, col), args_.dsum, start_ + col));
      core_.store(args_.dx, start_ + col, g);
    }
  }

  __aicore__ inline void accumulate(const Floats& tile, const MsfSpan& partials, int64_t col,
                                    const Floats& term) {
    const Floats sums = part(tile, col);
    const int64_t at = GetBlockIdx() * cols_ + col;
    if (is_first_row_) {
      sums.copy(term);
    } else {
      (is_wide_ ? core_.load(sums, partials, at) : sums).plus(term);
    }
    if (is_wide_ || is_last_row_) core_.store(partials, at, sums);
  }

  const MsfLayerNormGrad& args_;
  const Floats grad_, weight_, weight_sums_, bias_sums_;
  bool is_last_row_ = false;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_layer_norm_grad(MsfLayerNormGrad args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LayerNormBackward run(pipe, args);
}
