// The rule of core/lars_rule.h, on whole tiles and without double.
#include "ascend/kernels/multi_tensor.h"
#include "core/options.h"

namespace msf::ascend {

class LarsPass {
 protected:
  __aicore__ inline LarsPass(TPipe& pipe, const MsfLars& args)
      : args_(args),
        core_(pipe),
        weight_(core_.allocate()),
        grad_(core_.allocate()),
        flags_(setting<int64_t>(args.flags)),
        unscale_(1 / setting<float>(args.loss_scale)) {}

  __aicore__ inline void read_settings(int64_t tensor) {
    adapts_ = setting<float>(args_.adapt, tensor * args_.adapt_stride) != 0;
    decay_ = adapts_ ? setting<float>(args_.weight_decay, tensor * args_.weight_decay_stride) : 0;
  }

  __aicore__ inline void load(const MsfListed& t, const Tile& tile) {
    weight_ = core_.load(weight_.first(tile.numel), t.first, tile.begin);
    grad_ = core_.load(grad_.first(tile.numel), t.second, tile.begin).times(unscale_);
  }

  const MsfLars& args_;
  VectorCore core_;
  Floats weight_, grad_;
  const int64_t flags_;
  const float unscale_;
  bool adapts_ = false;
  float decay_ = 0;
};

class LarsSquares : LarsPass {
 public:
  __aicore__ inline LarsSquares(TPipe& pipe, const MsfLars& args) : LarsPass(pipe, args) {
    for_each_tile(args.batch, *this);
  }

  __aicore__ inline void begin(const MsfListed&, int64_t tensor) { read_settings(tensor); }

  __aicore__ inline void process(const MsfListed& t, const Tile& tile) {
    if (!adapts_) return;
    load(t, tile);
    if (flags_ & kDecayInNorm) grad_.plus(weight_, decay_);
    store_squares(core_, args_.weight_squares, tile, weight_);
    store_squares(core_, args_.grad_squares, tile, grad_);
  }
};

class LarsUpdate : LarsPass {
 public:
  __aicore__ inline LarsUpdate(TPipe& pipe, const MsfLars& args)
      : LarsPass(pipe, args),
        velocity_(core_.allocate()),
        momentum_(setting<float>(args.momentum)),
        undamped_(1 - setting<float>(args.dampening)) {
    for_each_tile(args.batch, *this);
  }

  __aicore__ inline void begin(const MsfListed& t, int64_t tensor) {
    read_settings(tensor);
    lr_ = setting<float>(args_.lr, tensor * args_.lr_stride);
    ratio_ = adapts_ ? trust_ratio(t) : 1;
  }

  __aicore__ inline void process(const MsfListed& t, const Tile& tile) {
    load(t, tile);
    grad_.plus(weight_, decay_).times(ratio_);
    if (args_.scale_only) return core_.store(t.third, tile.begin, grad_);
    const Floats velocity = core_.load(velocity_.first(tile.numel), t.third, tile.begin);
    core_.store(t.third, tile.begin, velocity.times(momentum_).plus(grad_, undamped_));
    weight_.plus(flags_ & kNesterov ? grad_.plus(velocity, momentum_) : velocity, -lr_);
    core_.store(t.first, tile.begin, weight_);
  }

 private:
  __aicore__ inline float trust_ratio(const MsfListed& t) {
    const int64_t tiles = tiles_in(t.numel, kTile);
    const float w = norm(core_, args_.weight_squares, t.first_tile, tiles, velocity_);
    const float g = norm(core_, args_.grad_squares, t.first_tile, tiles, velocity_);
    const float divisor =
        g + (flags_ & kDecayInNorm ? 0 : decay_ * w) + setting<float>(args_.epsilon);
    float ratio = divisor == 0 ? 0 : setting<float>(args_.coefficient) * w / divisor;
    if ((flags_ & kSkipZeroNorm) && (w == 0 || g == 0)) ratio = 1;
    if ((flags_ & kUseClip) && ratio != 0) ratio = ratio >= lr_ ? 1 : ratio / lr_;
    return ratio;
  }

  const Floats velocity_;
  const float momentum_, undamped_;
  float lr_ = 0, ratio_ = 1;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_lars_squares(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LarsSquares run(pipe, args);
}

void msf_launch_lars_squares(void* stream, const MsfLars* args) {
  MSF_LAUNCH(msf_lars_squares, args->batch.tiles.cores, stream, *args);
}

extern "C" __global__ __aicore__ void msf_lars_update(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::LarsUpdate run(pipe, args);
}

void msf_launch_lars_update(void* stream, const MsfLars* args) {
  MSF_LAUNCH(msf_lars_update, args->batch.tiles.cores, stream, *args);
}
