// A row that fits a tile is loaded once, and so are the weights. A wider one is loaded again, tile
// by tile, at each pass.
#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

// The passes that forward and backward share.
class RowPasses {
 protected:
  __aicore__ inline RowPasses(TPipe& pipe, const MsfSpan& x, const MsfSpan& residual, int64_t cols,
                              uint64_t eps)
      : core_(pipe),
        input_(x),
        residual_(residual),
        cols_(cols),
        is_wide_(cols > kTile),
        eps_(setting<float>(eps)),
        x_(core_.allocate()),
        scratch_(core_.allocate()) {}

  __aicore__ inline Floats part(const Floats& tile, int64_t col) const {
    return tile.first(lesser(kTile, cols_ - col));
  }
  __aicore__ inline float total(const Floats& x) { return core_.value(core_.sum(x)); }
  __aicore__ inline float average(float sum) const { return sum / static_cast<float>(cols_); }

  // The sum with a residual is normalised as it is stored, which is what backward reads.
  __aicore__ inline Floats load_input(int64_t col) {
    const Floats x = core_.load(part(x_, col), input_, start_ + col);
    if (residual_.address) {
      x.plus(core_.load(part(scratch_, col), residual_, start_ + col));
      core_.round(x, input_, scratch_);
    }
    return x;
  }

  // Also stores the row to `copy`, if there is one. The mean is in two parts, because one float
  // cannot hold it to within a spread far below it.
  __aicore__ inline void measure(int64_t row, const MsfSpan& copy) {
    start_ = row * cols_;
    float sum = 0, deviations = 0, squares = 0;
    for (int64_t col = 0; col < cols_; col += kTile) {
      const Floats x = load_input(col);
      if (copy.address) core_.store(copy, start_ + col, x);
      sum += total(x);
    }
    mean_ = average(sum);
    for (int64_t col = 0; col < cols_; col += kTile) {
      const Floats x = (is_wide_ ? load_input(col) : part(x_, col)).plus(-mean_);
      deviations += total(x);
      squares += total(part(scratch_, col).mul(x, x));
    }
    correction_ = average(deviations);
    const float variance = average(squares) - correction_ * correction_;
    inverse_std_ = 1 / core_.root((variance < 0 ? 0 : variance) + eps_);
    if (!is_wide_) part(x_, 0).plus(-correction_).times(inverse_std_);
  }

  __aicore__ inline Floats normalized(int64_t col) {
    if (!is_wide_) return part(x_, col);
    return load_input(col).plus(-mean_).plus(-correction_).times(inverse_std_);
  }

  // A tile of a vector that is the same for every row.
  __aicore__ inline Floats shared(const Floats& tile, const MsfSpan& vector, int64_t col,
                                  float absent) {
    return is_wide_ || is_first_row_ ? core_.load_or(part(tile, col), vector, col, absent)
                                     : part(tile, col);
  }

  VectorCore core_;
  const MsfSpan input_, residual_;
  const int64_t cols_;
  const bool is_wide_;
  const float eps_;
  const Floats x_, scratch_;
  bool is_first_row_ = true;
  int64_t start_ = 0;
  float mean_ = 0, correction_ = 0, inverse_std_ = 0;
};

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

extern "C" __global__ __aicore__ void msf_layer_norm(MsfLayerNorm args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LayerNormForward run(pipe, args);
}

void msf_launch_layer_norm(void* stream, const MsfLayerNorm* args) {
  MSF_LAUNCH(msf_layer_norm, args->rows.cores, stream, *args);
}

extern "C" __global__ __aicore__ void msf_layer_norm_grad(MsfLayerNormGrad args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LayerNormBackward run(pipe, args);
}

void msf_launch_layer_norm_grad(void* stream, const MsfLayerNormGrad* args) {
  MSF_LAUNCH(msf_layer_norm_grad, args->rows.cores, stream, *args);
}
