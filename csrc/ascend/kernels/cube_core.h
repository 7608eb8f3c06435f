// A cube core's matrix products, from global memory through L1 and L0 and back. Operands are whole
// fractals: the rows that a matrix lacks are zeros.
#pragma once

#include "ascend/kernels/common.h"

namespace msf::ascend {

constexpr int32_t kLongestSide = 128;  // Two such squares fill L0A, L0B or L0C.

// A matrix in L1. Its sides are multiples of 16.
template <class T>
struct Operand {
  LocalTensor<T> at;
  int32_t height, width;
  bool is_transposed;

  __aicore__ inline Operand transposed() const { return {at, height, width, !is_transposed}; }
  __aicore__ inline int32_t rows() const { return is_transposed ? width : height; }
  __aicore__ inline int32_t columns() const { return is_transposed ? height : width; }
};

// Matrices in L0C, each held from begin() to finish().
template <class T>
class Results {
 public:
  __aicore__ inline Results(TPipe& pipe, uint8_t count, int32_t floats_in_each) {
    pipe.InitBuffer(queue_, count, floats_in_each * sizeof(float));
  }

  __aicore__ inline LocalTensor<float> begin() { return queue_.template AllocTensor<float>(); }

  // `to` takes the first of the result's `height` rows, as floats or as T.
  __aicore__ inline void finish(const Rows& to, const LocalTensor<float>& result, int32_t height) {
    queue_.EnQue(result);
    LocalTensor<float> ready = queue_.template DeQue<float>();
    FixpipeParamsV220 params(to.width, to.count, height, to.stride, false);
    if (dtype_of(to.first) == DType::F32) {
      Fixpipe(global<float>(to.first.address), ready, params);
    } else {
      params.quantPre = IsSameType<T, half>::value ? QuantMode_t::F322F16 : QuantMode_t::F322BF16;
      Fixpipe(global<T>(to.first.address), ready, params);
    }
    queue_.FreeTensor(ready);
  }

 private:
  TQue<TPosition::CO1, 1> queue_;
};

template <class T>
class CubeCore {
 public:
  __aicore__ inline explicit CubeCore(TPipe& pipe) {
    constexpr uint32_t kBytes = kLongestSide * kLongestSide * sizeof(T);
    pipe.InitBuffer(l1_, 8, kBytes);
    pipe.InitBuffer(left_l0_, 2, kBytes);
    pipe.InitBuffer(right_l0_, 2, kBytes);
  }

  // An operand is held from fetch() to release(). Of L1's eight, the free ones let copies run
  // ahead.
  __aicore__ inline Operand<T> fetch(const Rows& from, int32_t height) {
    const LocalTensor<T> arriving = l1_.template AllocTensor<T>();
    copy_in(arriving, from, height);
    l1_.EnQue(arriving);
    return {l1_.template DeQue<T>(), height, from.width, false};
  }
  __aicore__ inline void release(Operand<T>& x) { l1_.FreeTensor(x.at); }

  // result = a * b, or += unless it is the first.
  __aicore__ inline void multiply(const LocalTensor<float>& result, const Operand<T>& a,
                                  const Operand<T>& b, bool is_first) {
    // L0A holds its fractals as the left matrix's rows, and L0B as the right one's, each
    // transposed.
    LocalTensor<T> left = stage(left_l0_, a, a.is_transposed);
    LocalTensor<T> right = stage(right_l0_, b, !b.is_transposed);
    MmadParams params;
    params.m = a.rows(), params.k = a.columns(), params.n = b.columns();
    params.cmatrixInitVal = is_first;
    // A product this small could overtake the one that it adds to.
    if (!is_first && a.rows() * b.columns() < 10 * kFractal) PipeBarrier<PIPE_M>();
    Mmad(result, left, right, params);
    left_l0_.FreeTensor(left);
    right_l0_.FreeTensor(right);
  }

  __aicore__ inline void product(const Rows& to, Results<T>& through, const Operand<T>& a,
                                 const Operand<T>& b) {
    const LocalTensor<float> result = through.begin();
    multiply(result, a, b, true);
    through.finish(to, result, a.rows());
  }

 private:
  static constexpr int32_t kSide = 16, kFractal = kSide * kSide;

  // L1 holds fractals column by column. That is already the order of a transposed operand's rows.
  template <class L0>
  __aicore__ inline LocalTensor<T> stage(L0& l0, const Operand<T>& x, bool flips_fractals) {
    const LocalTensor<T> to = l0.template AllocTensor<T>();
    const int32_t down = x.height / kSide, across = x.width / kSide;
    if (x.is_transposed) {
      LoadData(to, x.at, LoadData2DParams(0, down * across, 1, 0, 0, flips_fractals, 0));
    } else {
      const LoadData2DParams one_row(0, across, down, 0, 0, flips_fractals, 0);
      for (int32_t i = 0; i < down; ++i)
        LoadData(to[i * across * kFractal], x.at[i * kFractal], one_row);
    }
    l0.EnQue(to);
    return l0.template DeQue<T>();
  }

  __aicore__ inline void copy_in(const LocalTensor<T>& to, const Rows& rows, int32_t height) {
    if (rows.count < height) {
      const InitConstValueParams<uint16_t> zeros(1, height * rows.width / kSide, 0, 0);
      InitConstValue(to.template ReinterpretCast<uint16_t>(), zeros);
      PipeBarrier<PIPE_MTE2>();
    }
    // The instruction's stride has 16 bits. Rows that lie further apart come one at a time.
    const int32_t at_once = rows.stride <= 65535 ? rows.count : 1;
    const Nd2NzParams params(1, at_once, rows.width, 0, at_once > 1 ? rows.stride : rows.width,
                             height, 1, 0);
    for (int32_t row = 0; row < rows.count; row += at_once) {
      DataCopy(to[row * kSide], global<T>(offset(rows.first, row * rows.stride).address), params);
    }
  }

  TQue<TPosition::A1, 1> l1_;  // A1 and B1 are one memory, and either feeds both sides.
  TQue<TPosition::A2, 1> left_l0_;
  TQue<TPosition::B2, 1> right_l0_;
};

}  // namespace msf::ascend
