#include "ascend/kernels/multi_tensor.h"

namespace msf::ascend {

class ClipSquares {
 public:
  __aicore__ inline ClipSquares(TPipe& pipe, const MsfClip& args)
      : core_(pipe), x_(core_.allocate()), squares_(args.squares) {
    for_each_tile(args.batch, *this);
  }

  __aicore__ inline void begin(const MsfListed&, int64_t) {}

  __aicore__ inline void process(const MsfListed& t, const Tile& tile) {
    store_squares(core_, squares_, tile, core_.load(x_.first(tile.numel), t.first, tile.begin));
  }

 private:
  VectorCore core_;
  const Floats x_;
  const MsfSpan squares_;
};

// Every core adds up the same partial sums, which spares a third launch.
class ClipScale {
 public:
  __aicore__ inline ClipScale(TPipe& pipe, const MsfClip& args)
      : core_(pipe), x_(core_.allocate()) {
    const float limit = setting<float>(args.clip_norm);
    const float found = norm(core_, args.squares, 0, args.all_tiles, x_);
    factor_ = found <= limit ? 1 : limit / found;
    for_each_tile(args.batch, *this);
  }

  __aicore__ inline void begin(const MsfListed&, int64_t) {}

  __aicore__ inline void process(const MsfListed& t, const Tile& tile) {
    const Floats x = core_.load(x_.first(tile.numel), t.first, tile.begin);
    core_.store(t.second, tile.begin, x.times(factor_));
  }

 private:
  VectorCore core_;
  const Floats x_;
  float factor_;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_clip_squares(MsfClip args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::ClipSquares run(pipe, args);
}

void msf_launch_clip_squares(void* stream, const MsfClip* args) {
  MSF_LAUNCH(msf_clip_squares, args->batch.tiles.cores, stream, *args);
}

extern "C" __global__ __aicore__ void msf_clip_scale(MsfClip args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::ClipScale run(pipe, args);
}

void msf_launch_clip_scale(void* stream, const MsfClip* args) {
  MSF_LAUNCH(msf_clip_scale, args->batch.tiles.cores, stream, *args);
}
