// The rule of core/gelu_rule.h, on whole tiles. One kernel serves both directions: given `dy`, it
// is the backward one.
#include "ascend/kernels/vector_core.h"
#include "core/gelu_rule.h"

namespace msf::ascend {

// cdf(-a) = exp(c1 * a + ... + c5 * a^5) / 2, fitted so that the erf form is within 6e-7. That is
// enough for a 16-bit result, at half the cost of ErfForm, but not for a slope.
struct ShortErfFit {
  static constexpr float c1 = -0.797812781f, c2 = -0.318567563f, c3 = -0.036145291f,
                         c4 = 0.00498977138f, c5 = -0.000338326611f;
};

class GeluPass {
 public:
  __aicore__ inline GeluPass(TPipe& pipe, const MsfGelu& args)
      : args_(args),
        core_(pipe),
        use_tanh_(setting<int64_t>(args.use_tanh) != 0),
        x_(core_.allocate_staggered()),
        mass_(core_.allocate_staggered()),
        a_(core_.allocate_staggered()),
        scratch_(core_.allocate_staggered()),
        density_(core_.allocate_staggered()) {
    const Floats bias = core_.allocate_staggered(), bias_grad = core_.allocate_staggered();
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
        a_.abs(x_);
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

  // Keeps 0 * infinity out of the result. Mins may drop a NaN, so it comes after the tail's mass,
  // which carries it.
  __aicore__ inline Floats saturate() { return a_.min(a_, kGeluSaturation); }

  // Twice the mass. Two powers of a in each step save a multiplication.
  __aicore__ inline void short_erf_tail() {
    using Fit = ShortErfFit;
    const Floats a_squared = density_.mul(a_, a_);
    mass_.mul(a_, Fit::c5).plus(Fit::c4);
    mass_.times(a_squared).plus(a_, Fit::c3).plus(Fit::c2);
    mass_.times(a_squared).plus(a_, Fit::c1);
    mass_.exp(mass_);
  }

  __aicore__ inline void erf_tail() {
    const WholeTile t{scratch_.div(mass_.fill(1), scratch_.mul(a_, ErfForm::kShrink).plus(1))};
    WholeTile fit{mass_};
    ErfForm::set_fit(fit, t);
    mass_.times(density_.exp(density_.mul(a_, a_).times(-0.5f)));
  }

  __aicore__ inline void tanh_tail() {
    WholeTile exponent{mass_}, a_squared{density_.mul(a_, a_)};
    TanhForm::set_exponent(exponent, WholeTile{a_}, a_squared);
    const Floats e = mass_.exp(mass_);
    mass_.div(e, scratch_.add(e, 1));
  }

  // From what the tail's function has left.
  __aicore__ inline Floats density() {
    if (!use_tanh_) return density_.times(ErfForm::kPeak);
    WholeTile slope{density_}, a_squared{density_.mul(a_, a_)};
    TanhForm::set_slope(slope, a_squared);
    return density_.div(density_.times(mass_), scratch_);
  }

  __aicore__ inline Floats activation() {
    const bool is_short = !use_tanh_ && dtype_of(args_.result) != DType::F32;
    is_short ? short_erf_tail() : use_tanh_ ? tanh_tail() : erf_tail();
    return x_.max(x_, 0).plus(mass_.times(saturate()), is_short ? -0.5f : -1.0f);
  }

  __aicore__ inline Floats gradient(int64_t at) {
    use_tanh_ ? tanh_tail() : erf_tail();
    saturate();
    const Floats slope = mass_.sub(mass_, density().times(a_));  // At -|x|.
    core_.test.where(x_, CMPMODE::GT, 0).pick(slope, scratch_.mul(slope, -1).plus(1), slope);
    return slope.times(core_.load(scratch_, args_.dy, at));
  }

  const MsfGelu& args_;
  VectorCore core_;
  const bool use_tanh_;
  Floats x_, mass_, a_, scratch_, density_;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_gelu(MsfGelu args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::GeluPass run(pipe, args);
}
