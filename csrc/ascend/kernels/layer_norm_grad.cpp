#include "ascend/kernels/row_passes.h"

namespace msf::ascend {

// Each core leaves one row of partial sums for the weight, and one for the bias.
class LayerNormBackward : RowPasses {
 public:
  __aicore__ inline LayerNormBackward(TPipe& pipe, const MsfLayerNormGrad& args)
      : RowPasses(pipe, args.x, {0, 0}, args.cols, args.eps, kCapacity),
        args_(args),
        weight_(allocate_row()),
        dy_(allocate_tile()),
        weight_sums_(allocate_row()),
        bias_sums_(allocate_row()),
        shift_(core_, most_rows_),
        slope_(core_, most_rows_) {
    const Share share = share_of(args.rows, GetBlockIdx());
    for (int64_t row = share.begin; row < share.end; row += most_rows_) {
      is_last_ = row + most_rows_ >= share.end;
      measure(share, row, {0, 0});
      add_up();
      store_gradient();
    }
  }

 private:
  static constexpr int32_t kCapacity = 3 * kTile / 2;  // Three tiles and three rows must fit.

  // g = dy * weight.
  __aicore__ inline RowTile weighted(const RowTile& dy, int64_t col) {
    return part(scratch_, col).mul(dy, shared(weight_, args_.weight, col, 1));
  }

  // Down the rows for the parameters. Along them, shift = mean(g) and slope = mean(g * z).
  __aicore__ inline void add_up() {
    if (is_wide_) order<HardEvent::MTE3_MTE2>();  // The last row's partial sums are read back.
    for (int64_t col = 0; col < cols_; col += kTile) {
      const RowTile z = normalized(col), dy = load(dy_, args_.dy, col), dy_z = part(scratch_, col);
      dy_z.all().mul(dy.all(), z.all());
      accumulate(weight_sums_, args_.weight_partials, col, dy_z.column_sums());
      const RowTile g = weighted(dy, col), g_z = part(dy_, col);
      accumulate(bias_sums_, args_.bias_partials, col, dy.column_sums());
      g_z.all().mul(g.all(), z.all());
      sums_.add(shift_.values, g, col == 0);
      sums_.add(slope_.values, g_z, col == 0);
    }
    average(shift_);
    average(slope_);
  }

  // dx = (g - shift - z * slope) / std + dsum.
  __aicore__ inline void store_gradient() {
    for (int64_t col = 0; col < cols_; col += kTile) {
      const RowTile z = normalized(col);
      const RowTile g = is_wide_ ? weighted(load(dy_, args_.dy, col), col) : part(scratch_, col);
      const Floats dx = g.minus(shift_.per_row()).all();
      dx.sub(dx, z.times(slope_.per_row()).all());
      g.times(inverse_std_.per_row());
      if (args_.dsum.address) dx.plus(load(x_, args_.dsum, col).all());
      store(args_.dx, col, g);
    }
  }

  __aicore__ inline void accumulate(const Floats& row, const MsfSpan& partials, int64_t col,
                                    const Floats& term) {
    const Floats sums = row.first(term.count);
    const int64_t at = GetBlockIdx() * cols_ + col;
    if (is_first_) {
      sums.copy(term);
    } else {
      (is_wide_ ? core_.load(sums, partials, at) : sums).plus(term);
    }
    if (is_wide_ || is_last_) core_.store(partials, at, sums);
  }

  const MsfLayerNormGrad& args_;
  const Floats weight_, dy_, weight_sums_, bias_sums_;
  const PerRow shift_, slope_;
  bool is_last_ = false;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_layer_norm_grad(MsfLayerNormGrad args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LayerNormBackward run(pipe, args);
}
