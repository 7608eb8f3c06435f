// A vector core's way in and out. Tiles of any float type pass through two double-buffered queues,
// so the copies of neighbouring tiles overlap the arithmetic, which is all in float32.
#pragma once

#include "ascend/kernels/floats.h"

namespace msf::ascend {

// Takes 65 kB of the 184. That leaves room for seven tiles.
class VectorCore {
 public:
  __aicore__ inline explicit VectorCore(TPipe& pipe) : pipe_(pipe) {
    pipe.InitBuffer(in_, 2, kTile * sizeof(float));
    pipe.InitBuffer(out_, 2, kTile * sizeof(float));
    test = {allocate(kTile / 32).at.ReinterpretCast<uint8_t>()};
    partials_ = allocate(kRepeat);
    result_ = allocate(kBlock).first(1);
  }

  Condition test;

  __aicore__ inline Floats allocate(int32_t count = kTile) {
    TBuf<TPosition::VECCALC> buffer;
    pipe_.InitBuffer(buffer, count * sizeof(float));
    return {buffer.Get<float>(), count};
  }

  // Two operands that lie a multiple of 512 bytes apart are read from the same banks, in turn. Of
  // buffers allocated like this, each is clear of the one before it.
  __aicore__ inline Floats allocate_staggered(int32_t count = kTile) {
    return allocate(round_up(count, 2 * kRepeat) + kRepeat).first(count);
  }

  // The most elements in one load or store.
  __aicore__ static inline int32_t most_of(const MsfSpan& like) {
    return kTile * 4 / width_of(like);
  }

  // The distance between the rows of one load or store: a copy pads each to 32 bytes.
  __aicore__ static inline int32_t pitch_of(const MsfSpan& like, int32_t width) {
    return width_of(like) == 4 ? round_up(width, 8) : round_up(width, 16);
  }

  __aicore__ inline Floats load(const Floats& to, const Rows& from) {
    const int32_t count = extent(from);
    LocalTensor<uint8_t> raw = receive(from, 0);
    if (dtype_of(from.first) == DType::F32) {
      Muls(to.at, raw.ReinterpretCast<float>(), 1.0f, count);
    } else {
      widen(to.first(count), raw, from.first);
    }
    in_.FreeTensor(raw);
    return to.done();
  }
  __aicore__ inline Floats load(const Floats& to, const MsfSpan& from, int64_t at) {
    return load(to, {offset(from, at), to.count, 1, to.count});
  }
  __aicore__ inline Floats load_or(const Floats& to, const MsfSpan& from, int64_t at,
                                   float absent) {
    return from.address ? load(to, from, at) : to.fill(absent);
  }

  // Bools become 0 and 1, in rows of `pitch`, which is a multiple of 32.
  __aicore__ inline Floats load_bools(const Floats& to, const Rows& from, int32_t pitch) {
    const int32_t count = from.count * pitch;
    LocalTensor<uint8_t> raw = receive(from, (pitch - from.width) / 32);
    const LocalTensor<half> halves = raw[kTile].ReinterpretCast<half>();
    Cast(halves, raw, RoundMode::CAST_NONE, count);
    to.done();
    Cast(to.at, halves, RoundMode::CAST_NONE, count);
    in_.FreeTensor(raw);
    return to.done();
  }

  __aicore__ inline void store(const Rows& to, const Floats& from) {
    const int32_t count = extent(to);
    const LocalTensor<uint8_t> raw = out_.AllocTensor<uint8_t>();
    if (dtype_of(to.first) == DType::F32) {
      Muls(raw.ReinterpretCast<float>(), from.at, 1.0f, count);
    } else {
      narrow(raw, from.first(count), to.first);
    }
    send(to, raw);
  }
  __aicore__ inline void store(const MsfSpan& to, int64_t at, const Floats& from) {
    store({offset(to, at), from.count, 1, from.count}, from);
  }

  // Up to a tile of floats' worth of bytes, unchanged.
  __aicore__ inline void copy(const Rows& to, const Rows& from) {
    LocalTensor<uint8_t> source = receive(from, 0);
    const LocalTensor<uint8_t> raw = out_.AllocTensor<uint8_t>();
    const int32_t pairs = (from.width * width_of(from.first) + 1) / 2;
    Adds(raw.ReinterpretCast<int16_t>(), source.ReinterpretCast<int16_t>(), int16_t{0}, pairs);
    in_.FreeTensor(source);
    send(to, raw);
  }

  // Leaves `x` as it would be after a store to `like` and a load.
  __aicore__ inline void round(const Floats& x, const MsfSpan& like, const Floats& scratch) {
    if (dtype_of(like) == DType::F32) return;
    narrow(scratch.at.ReinterpretCast<uint8_t>(), x, like);
    x.done();
    widen(x, scratch.at.ReinterpretCast<uint8_t>(), like);
    x.done();
  }

  // Of up to a tile, as two levels of trees. It holds until the next sum or root.
  __aicore__ inline Floats sum(const Floats& x) {
    const int32_t whole = x.count / kRepeat, rest = x.count % kRepeat;
    if (whole > 0) WholeReduceSum(partials_.at, x.at, kRepeat, whole, 1, 1, 8), x.done();
    if (rest > 0) WholeReduceSum(partials_.at[whole], x.at[whole * kRepeat], rest, 1, 1, 1, 8);
    x.done();
    WholeReduceSum(result_.at, partials_.at, whole + (rest > 0 ? 1 : 0), 1, 1, 1, 8);
    return result_.done();
  }

  // Stalls the scalar unit until the vector unit has caught up.
  __aicore__ inline float value(const Floats& x) {
    order<HardEvent::V_S>();
    return x.at.GetValue(0);
  }

  // Sqrt is not specified at 0.
  __aicore__ inline float root(float x) { return x > 0 ? value(result_.sqrt(result_.fill(x))) : x; }

 private:
  __aicore__ static inline int32_t extent(const Rows& rows) {
    return rows.count > 0 ? (rows.count - 1) * pitch_of(rows.first, rows.width) + rows.width : 0;
  }
  __aicore__ static inline DataCopyExtParams in_bytes(const Rows& rows) {
    const int32_t size = width_of(rows.first);
    return {static_cast<uint16_t>(rows.count), static_cast<uint32_t>(rows.width * size), 0, 0, 0};
  }
  __aicore__ static inline uint32_t gap(const Rows& rows) {
    return rows.count > 1 ? (rows.stride - rows.width) * width_of(rows.first) : 0;
  }

  __aicore__ inline LocalTensor<uint8_t> receive(const Rows& from, uint32_t blocks_between) {
    DataCopyExtParams params = in_bytes(from);
    params.srcStride = gap(from), params.dstStride = blocks_between;
    const LocalTensor<uint8_t> raw = in_.AllocTensor<uint8_t>();
    DataCopyPad(raw, global<uint8_t>(from.first.address), params,
                DataCopyPadExtParams<uint8_t>{false, 0, 0, 0});
    in_.EnQue(raw);
    return in_.DeQue<uint8_t>();
  }

  __aicore__ inline void send(const Rows& to, const LocalTensor<uint8_t>& raw) {
    PipeBarrier<PIPE_V>();
    out_.EnQue(raw);
    LocalTensor<uint8_t> ready = out_.DeQue<uint8_t>();
    DataCopyExtParams params = in_bytes(to);
    params.dstStride = gap(to);
    DataCopyPad(global<uint8_t>(to.first.address), ready, params);
    out_.FreeTensor(ready);
  }

  __aicore__ static inline void widen(const Floats& to, const LocalTensor<uint8_t>& raw,
                                      const MsfSpan& like) {
    if (dtype_of(like) == DType::F16) {
      Cast(to.at, raw.ReinterpretCast<half>(), RoundMode::CAST_NONE, to.count);
    } else {
      Cast(to.at, raw.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, to.count);
    }
  }

  __aicore__ static inline void narrow(const LocalTensor<uint8_t>& raw, const Floats& from,
                                       const MsfSpan& like) {
    if (dtype_of(like) == DType::F16) {
      Cast(raw.ReinterpretCast<half>(), from.at, RoundMode::CAST_RINT, from.count);
    } else {
      Cast(raw.ReinterpretCast<bfloat16_t>(), from.at, RoundMode::CAST_RINT, from.count);
    }
  }

  TPipe& pipe_;
  TQue<TPosition::VECIN, 1> in_;
  TQue<TPosition::VECOUT, 1> out_;
  Floats partials_, result_;
};

}  // namespace msf::ascend
