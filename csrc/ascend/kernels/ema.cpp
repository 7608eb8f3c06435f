#include "ascend/kernels/multi_tensor.h"

namespace msf::ascend {

class Ema {
 public:
  __aicore__ inline Ema(TPipe& pipe, const MsfEma& args)
      : core_(pipe),
        shadow_(core_.allocate()),
        param_(core_.allocate()),
        mixed_(core_.allocate()),
        rate_(setting<float>(args.rate)) {
    if (rate_ != 0) for_each_tile(args.batch, *this);
  }

  __aicore__ inline void begin(const MsfListed&, int64_t) {}

  __aicore__ inline void process(const MsfListed& t, const Tile& tile) {
    if (dtype_of(t.first) >= DType::Bool) return copy_integers(t, tile);
    const Floats param = core_.load(param_.first(tile.numel), t.second, tile.begin);
    if (rate_ != 1) {
      const Floats shadow = core_.load(shadow_.first(tile.numel), t.first, tile.begin);
      const Floats mixed = mixed_.first(tile.numel).sub(param, shadow).times(rate_).plus(shadow);
      // A constant infinity must stay one.
      core_.test.where(shadow, CMPMODE::EQ, param).pick(param, shadow, mixed);
    }
    core_.store(t.first, tile.begin, param);
  }

 private:
  // In halves, because a tile of int64 would not fit the queue.
  __aicore__ inline void copy_integers(const MsfListed& t, const Tile& tile) {
    for (int32_t done = 0; done < tile.numel; done += kTile / 2) {
      const int32_t count = lesser(kTile / 2, tile.numel - done);
      core_.copy({offset(t.first, tile.begin + done), count, 1, count},
                 {offset(t.second, tile.begin + done), count, 1, count});
    }
  }

  VectorCore core_;
  const Floats shadow_, param_, mixed_;
  const float rate_;
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_ema(MsfEma args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::Ema run(pipe, args);
}

void msf_launch_ema(void* stream, const MsfEma* args) {
  MSF_LAUNCH(msf_ema, args->batch.tiles.cores, stream, *args);
}
