// A cube core's matrix products, from global memory through L1 and L0 and back. Tiles are whole:
// the rows that a matrix lacks are zeros.
#pragma once

#include "ascend/attention_arguments.h"
#include "ascend/kernels/common.h"

namespace msf::ascend {

// `height` is a multiple of 16, and so is the rows' width.
struct Operand {
  Rows rows;
  int32_t height;
  bool is_transposed;
};

template <class T>
class CubeCore {
 public:
  __aicore__ inline explicit CubeCore(TPipe& pipe) {
    constexpr uint32_t kLeft = kQueryTile * kKeyTile, kRight = kKeyTile * 128;
    pipe.InitBuffer(left_l1_, 2, kLeft * sizeof(T));
    pipe.InitBuffer(right_l1_, 2, kRight * sizeof(T));
    pipe.InitBuffer(left_l0_, 2, kLeft * sizeof(T));
    pipe.InitBuffer(right_l0_, 2, kRight * sizeof(T));
    pipe.InitBuffer(results_, 4, kLeft * sizeof(float));
  }

  // A result is held from begin() to finish().
  __aicore__ inline LocalTensor<float> begin() { return results_.template AllocTensor<float>(); }

  // result = a * b, or += unless it is the first.
  __aicore__ inline void multiply(const LocalTensor<float>& result, const Operand& a,
                                  const Operand& b, bool is_first) {
    // L0A holds its fractals as the left matrix's rows, and L0B as the right one's, each
    // transposed.
    LocalTensor<T> left = stage(left_l1_, left_l0_, a, a.is_transposed);
    LocalTensor<T> right = stage(right_l1_, right_l0_, b, !b.is_transposed);
    MmadParams params;
    params.m = a.is_transposed ? a.rows.width : a.height;
    params.k = a.is_transposed ? a.height : a.rows.width;
    params.n = b.is_transposed ? b.height : b.rows.width;
    params.cmatrixInitVal = is_first;
    Mmad(result, left, right, params);
    left_l0_.FreeTensor(left);
    right_l0_.FreeTensor(right);
  }

  // Every result has kQueryTile rows, of which `to` takes the first.
  __aicore__ inline void finish(const Rows& to, const LocalTensor<float>& result) {
    results_.EnQue(result);
    LocalTensor<float> ready = results_.template DeQue<float>();
    FixpipeParamsV220 params(to.width, to.count, kQueryTile, to.stride, false);
    if (dtype_of(to.first) == DType::F32) {
      Fixpipe(global<float>(to.first.address), ready, params);
    } else {
      params.quantPre = IsSameType<T, half>::value ? QuantMode_t::F322F16 : QuantMode_t::F322BF16;
      Fixpipe(global<T>(to.first.address), ready, params);
    }
    results_.FreeTensor(ready);
  }

  __aicore__ inline void product(const Rows& to, const Operand& a, const Operand& b) {
    const LocalTensor<float> result = begin();
    multiply(result, a, b, true);
    finish(to, result);
  }

 private:
  static constexpr int32_t kSide = 16, kFractal = kSide * kSide;

  // L1 holds fractals column by column. That is already the order of a transposed operand's rows.
  template <class L1, class L0>
  __aicore__ inline LocalTensor<T> stage(L1& l1, L0& l0, const Operand& x, bool flips_fractals) {
    const LocalTensor<T> arriving = l1.template AllocTensor<T>();
    fetch(arriving, x);
    l1.EnQue(arriving);
    LocalTensor<T> from = l1.template DeQue<T>();
    const LocalTensor<T> to = l0.template AllocTensor<T>();
    const int32_t down = x.height / kSide, across = x.rows.width / kSide;
    if (x.is_transposed) {
      LoadData(to, from, LoadData2DParams(0, down * across, 1, 0, 0, flips_fractals, 0));
    } else {
      const LoadData2DParams one_row(0, across, down, 0, 0, flips_fractals, 0);
      for (int32_t i = 0; i < down; ++i)
        LoadData(to[i * across * kFractal], from[i * kFractal], one_row);
    }
    l1.FreeTensor(from);
    l0.EnQue(to);
    return l0.template DeQue<T>();
  }

  __aicore__ inline void fetch(const LocalTensor<T>& to, const Operand& x) {
    const Rows& rows = x.rows;
    if (rows.count < x.height) {
      const InitConstValueParams<uint16_t> zeros(1, x.height * rows.width / kSide, 0, 0);
      InitConstValue(to.template ReinterpretCast<uint16_t>(), zeros);
      PipeBarrier<PIPE_MTE2>();
    }
    // The instruction's stride has 16 bits. Rows that lie further apart come one at a time.
    const int32_t at_once = rows.stride <= 65535 ? rows.count : 1;
    const Nd2NzParams params(1, at_once, rows.width, 0, at_once > 1 ? rows.stride : rows.width,
                             x.height, 1, 0);
    for (int32_t row = 0; row < rows.count; row += at_once) {
      DataCopy(to[row * kSide], global<T>(offset(rows.first, row * rows.stride).address), params);
    }
  }

  TQue<TPosition::A1, 1> left_l1_;
  TQue<TPosition::B1, 1> right_l1_;
  TQue<TPosition::A2, 1> left_l0_;
  TQue<TPosition::B2, 1> right_l0_;
  TQue<TPosition::CO1, 1> results_;
};

}  // namespace msf::ascend
