// The rule of core/gelu_rule.h, on whole tiles. One kernel serves both directions: given `dy`, it
// is the backward one.
#include "ascend/kernels/vector_core.h"
#include "core/gelu_rule.h"

namespace msf::ascend {

class GeluPass {
 public:
  __aicore__ inline GeluPass(TPipe& pipe, const MsfGelu& args)
      : args_(args),
        core_(pipe),
        use_tanh_(setting<int64_t>(args.use_tanh) != 0),
        x_(core_.allocate()),
        a_(core_.allocate()),
        mass_(core_.allocate()),
        density_(core_.allocate()),
        scratch_(core_.allocate()) {
    const Floats bias = core_.allocate(), bias_grad = core_.allocate();
    const Share rows = share_of(args.rows, GetBlockIdx());
    // Columns outside, so that a tile of the bias and of its gradient serves all the rows.
    for (int64_t col = 0; col < args.cols; col += kTile) {
      const int64_t width = lesser(kTile, args.cols - col);
      if (args.bias.address) core_.load(bias.first(width), args.bias, col);
      if (args.partials.address) bias_grad.first(width).fill(0);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t at = row * args.cols + col;
        resize(lesser(width, args.numel - at));
        core_.load(x_, args.x, at);
        if (args.bias.address) x_.plus(bias);
        find_tail();
        const Floats result = args.dy.address ? gradient(at) : activation();
        if (args.partials.address) bias_grad.first(width).plus(result);
        core_.store(args.result, at, result);
      }
      if (args.partials.address) {
        core_.store(args.partials, GetBlockIdx() * args.cols + col, bias_grad.first(width));
      }
    }
  }

 private:
  __aicore__ inline void resize(int32_t count) {
    x_.count = a_.count = mass_.count = density_.count = scratch_.count = count;
  }

  __aicore__ inline void find_tail() {
    // A selection, because Mins does not promise to keep a NaN.
    core_.test.where(a_.abs(x_), CMPMODE::GT, kGeluSaturation)
        .pick(a_, scratch_.fill(kGeluSaturation), a_);
    use_tanh_ ? tanh_tail() : erf_tail();
  }

  __aicore__ inline void erf_tail() {
    const WholeTile t{scratch_.div(mass_.fill(1), scratch_.mul(a_, ErfForm::kShrink).plus(1))};
    WholeTile fit{mass_};
    ErfForm::set_fit(fit, t);
    mass_.times(density_.exp(density_.mul(a_, a_).times(-0.5f)));
    if (args_.dy.address) density_.times(ErfForm::kPeak);
  }

  __aicore__ inline void tanh_tail() {
    WholeTile exponent{mass_}, a_squared{density_.mul(a_, a_)};
    TanhForm::set_exponent(exponent, WholeTile{a_}, a_squared);
    const Floats e = mass_.exp(mass_);
    mass_.div(e, scratch_.add(e, 1));
    if (!args_.dy.address) return;
    WholeTile slope{density_};
    TanhForm::set_slope(slope, a_squared);
    density_.div(density_.times(mass_), scratch_);
  }

  __aicore__ inline Floats activation() { return x_.sub(x_.max(x_, 0), mass_.times(a_)); }

  __aicore__ inline Floats gradient(int64_t at) {
    const Floats slope = mass_.sub(mass_, density_.times(a_));  // At -|x|.
    core_.test.where(x_, CMPMODE::GT, 0).pick(slope, scratch_.mul(slope, -1).plus(1), slope);
    return slope.times(core_.load(scratch_, args_.dy, at));
  }

  const MsfGelu& args_;
  VectorCore core_;
  const bool use_tanh_;
  Floats x_, a_, mass_, density_, scratch_;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_gelu(MsfGelu args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::GeluPass run(pipe, args);
}
