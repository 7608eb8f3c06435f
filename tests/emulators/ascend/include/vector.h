// The vector pipe. Only the types that the kernels use are allowed: in particular the chip has no
// arithmetic on bfloat16.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "repeats.h"

namespace AscendC {

enum class RoundMode { CAST_NONE, CAST_RINT };
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_ONLY_VALUE = 2 };

struct BinaryRepeatParams {
  BinaryRepeatParams(uint8_t dstBlk, uint8_t src0Blk, uint8_t src1Blk, uint8_t dstRep,
                     uint8_t src0Rep, uint8_t src1Rep)
      : block{dstBlk, src0Blk, src1Blk}, repeat{dstRep, src0Rep, src1Rep} {}
  uint8_t block[3], repeat[3];
};

struct UnaryRepeatParams {
  UnaryRepeatParams(uint16_t dstBlk, uint16_t srcBlk, uint8_t dstRep, uint8_t srcRep)
      : block{dstBlk, srcBlk}, repeat{dstRep, srcRep} {}
  uint16_t block[2];
  uint8_t repeat[2];
};

struct BrcbRepeatParams {
  BrcbRepeatParams(uint16_t dstBlk, uint16_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}
  uint16_t dstBlkStride, dstRepStride;
};

}  // namespace AscendC

namespace npu {

// Operand 0 is the destination.
template <class T, class Params>
Strided<T> operand(int index, const Typed<T>& tensor, const Params& params) {
  return {tensor, params.block[index], params.repeat[index]};
}

template <class T, class U>
auto conversion(AscendC::RoundMode mode) {
  constexpr bool kNarrows = std::is_same_v<U, float> && is_one_of<T, half, bfloat16_t>;
  constexpr bool kWidens = (std::is_same_v<T, float> && is_one_of<U, half, bfloat16_t>) ||
                           (std::is_same_v<T, half> && std::is_same_v<U, uint8_t>);
  static_assert(kNarrows || kWidens, "no such cast");
  const bool is_none = mode == AscendC::RoundMode::CAST_NONE;
  expect(kWidens ? is_none : !is_none || std::is_same_v<T, half>, "an invalid rounding mode");
  return [](U x) { return narrowed<T>(widened(x)); };
}

inline int fused_multiply_add_cycles(const View& a, const View& b, const View& c) {
  return a.at == b.at || a.at == c.at || b.at == c.at ? cost::kSimple : cost::kThreeOperands;
}

// The manual does not say that these keep a NaN, so here they drop it.
inline float larger(float a, float b) { return a > b || b != b ? a : b; }
inline float smaller(float a, float b) { return a < b || b != b ? a : b; }

template <class Other>
void compare(const Typed<uint8_t>& dst, const float* a, Other b, AscendC::CMPMODE mode,
             uint32_t count) {
  expect(count % 64 == 0, "a comparison of a partial repeat");
  uint8_t* bits = dst.in(kUB).write(0, count / 8);
  std::fill_n(bits, count / 8, 0);
  for (uint32_t i = 0; i < count; ++i) {
    const float x = a[i], y = b(i);
    const bool by_mode[] = {x<y, x> y, x == y, x <= y, x >= y, x != y};
    bits[i / 8] |= by_mode[int(mode)] << i % 8;
  }
}

template <class Other>
void select(const Typed<float>& dst, const Typed<uint8_t>& mask, const Typed<float>& yes, Other no,
            uint32_t count) {
  const uint8_t* bits = mask.in(kUB).read(0, (count + 7) / 8);
  const float* a = yes.in(kUB).read(0, count);
  float* out = dst.in(kUB).write(0, count);
  for (uint32_t i = 0; i < count; ++i) out[i] = bits[i / 8] >> i % 8 & 1 ? a[i] : no(i);
}

}  // namespace npu

namespace AscendC {

#define ARITHMETIC(T) static_assert(npu::is_one_of<T, float, int16_t>, "no arithmetic on this type")

#define OPERAND(index, tensor) npu::operand(index, tensor, params)

#define BINARY(Name, cycles, f)                                                                 \
  template <class T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,  \
            const int32_t& count) {                                                             \
    ARITHMETIC(T);                                                                              \
    npu::map(npu::cost::cycles, dst, count, [](T a, T b) { return f(a, b); }, src0, src1);      \
  }                                                                                             \
  template <class T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,  \
            uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {        \
    ARITHMETIC(T);                                                                              \
    npu::map_repeats(npu::cost::cycles, OPERAND(0, dst), mask, repeatTime, f, OPERAND(1, src0), \
                     OPERAND(2, src1));                                                         \
  }

// The manual does not say whether the product is rounded. Here it is.
#define MULTIPLY_ADD(Name, cycles, value)                                                      \
  inline void Name(const LocalTensor<float>& dst, const LocalTensor<float>& src0,              \
                   const LocalTensor<float>& src1, const int32_t& count) {                     \
    npu::map(                                                                                  \
        cycles, dst, count, [](float d, float a, float b) { return value; }, dst, src0, src1); \
  }                                                                                            \
  inline void Name(const LocalTensor<float>& dst, const LocalTensor<float>& src0,              \
                   const LocalTensor<float>& src1, uint64_t mask, const uint8_t repeatTime,    \
                   const BinaryRepeatParams& params) {                                         \
    npu::map_repeats(                                                                          \
        cycles, OPERAND(0, dst), mask, repeatTime,                                             \
        [](float d, float a, float b) { return value; }, OPERAND(0, dst), OPERAND(1, src0),    \
        OPERAND(2, src1));                                                                     \
  }

#define WITH_SCALAR(Name, f)                                                                   \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,        \
            const int32_t& count) {                                                            \
    ARITHMETIC(T);                                                                             \
    npu::map(npu::cost::kSimple, dst, count, [b = scalarValue](T a) { return f(a, b); }, src); \
  }                                                                                            \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,        \
            uint64_t mask, const uint8_t repeatTime, const UnaryRepeatParams& params) {        \
    ARITHMETIC(T);                                                                             \
    npu::map_repeats(                                                                          \
        npu::cost::kSimple, OPERAND(0, dst), mask, repeatTime,                                 \
        [b = scalarValue](T a) { return f(a, b); }, OPERAND(1, src));                          \
  }

#define UNARY(Name, cycles, value)                                                        \
  template <class T>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) { \
    static_assert(std::is_same_v<T, float>, "no arithmetic on this type");                \
    npu::map(npu::cost::cycles, dst, count, [](T x) { return value; }, src);              \
  }                                                                                       \
  template <class T>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask,          \
            const uint8_t repeatTime, const UnaryRepeatParams& params) {                  \
    static_assert(std::is_same_v<T, float>, "no arithmetic on this type");                \
    npu::map_repeats(                                                                     \
        npu::cost::cycles, OPERAND(0, dst), mask, repeatTime, [](T x) { return value; },  \
        OPERAND(1, src));                                                                 \
  }

BINARY(Add, kSimple, std::plus<>())
BINARY(Sub, kSimple, std::minus<>())
BINARY(Mul, kSimple, std::multiplies<>())
BINARY(Div, kExpDivSqrt, std::divides<float>())
BINARY(Max, kSimple, npu::larger)
BINARY(Min, kSimple, npu::smaller)
MULTIPLY_ADD(MulAddDst, npu::cost::kThreeOperands, (a * b) + d)
MULTIPLY_ADD(FusedMulAdd, npu::fused_multiply_add_cycles(dst.view, src0.view, src1.view),
             (d * a) + b)
WITH_SCALAR(Adds, std::plus<>())
WITH_SCALAR(Muls, std::multiplies<>())
WITH_SCALAR(Maxs, npu::larger)
WITH_SCALAR(Mins, npu::smaller)
UNARY(Abs, kSimple, std::fabs(x))
UNARY(Exp, kExpDivSqrt, std::exp(x))
UNARY(Sqrt, kExpDivSqrt, x > 0 ? std::sqrt(x) : NAN)  // Not specified at 0.

#undef UNARY
#undef WITH_SCALAR
#undef MULTIPLY_ADD
#undef BINARY

template <class T>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
          const int32_t& count) {
  ARITHMETIC(T);
  npu::map(
      npu::cost::kSimple, dst, count, [x = scalarValue](T sum, T a) { return sum + a * x; }, dst,
      src);
}

template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, const int32_t& count) {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4);
  npu::map(npu::cost::kSimple, dst, count, [x = scalarValue] { return x; });
}

template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, uint64_t mask,
               const uint8_t repeatTime, const uint16_t dstBlockStride,
               const uint8_t dstRepeatStride) {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4);
  npu::map_repeats(npu::cost::kSimple, npu::Strided<T>(dst, dstBlockStride, dstRepeatStride), mask,
                   repeatTime, [x = scalarValue] { return x; });
}

template <class T>
void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count) {
  ARITHMETIC(T);
  npu::map(npu::cost::kSimple, dst, count, [next = firstValue]() mutable { return next++; });
}

#undef ARITHMETIC

template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint32_t count) {
  npu::map(npu::cost::kSimple, dst, count, npu::conversion<T, U>(roundMode), src);
}

// A repeat of the narrower operand has four blocks.
template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint64_t mask, const uint8_t repeatTime, const UnaryRepeatParams& params) {
  npu::map_repeats(npu::cost::kSimple, OPERAND(0, dst), mask, repeatTime,
                   npu::conversion<T, U>(roundMode), OPERAND(1, src));
}

#undef OPERAND

inline void Brcb(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                 const uint8_t repeatTime, const BrcbRepeatParams& params) {
  npu::expect(params.dstBlkStride == 1 && params.dstRepStride == 8,
              "only a dense Brcb is emulated");
  npu::expect(dst.view.end != src.view.end, "operands overlap partly");
  npu::issue(PIPE_V, npu::cost::kSimple * repeatTime);
  const float* in = src.in(npu::kUB).read(0, 8 * repeatTime);
  float* out = dst.in(npu::kUB).write(0, 64 * repeatTime);
  for (int i = 0; i < 64 * repeatTime; ++i) out[i] = in[i / 8];
}

inline void WholeReduceSum(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           const int32_t mask, const int32_t repeatTime, const int32_t dstRepStride,
                           const int32_t srcBlkStride, const int32_t srcRepStride) {
  npu::reduce_repeats(64, dst, dstRepStride, {src, srcBlkStride, srcRepStride}, mask, repeatTime, 0,
                      std::plus<>());
}

inline void WholeReduceMax(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           const int32_t mask, const int32_t repeatTime, const int32_t dstRepStride,
                           const int32_t srcBlkStride, const int32_t srcRepStride,
                           ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  npu::expect(order == ReduceOrder::ORDER_ONLY_VALUE, "indices are not emulated");
  npu::reduce_repeats(64, dst, dstRepStride, {src, srcBlkStride, srcRepStride}, mask, repeatTime,
                      -INFINITY, npu::larger);
}

// Unlike WholeReduce, these take the repeats before the mask.
inline void BlockReduceSum(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           const int32_t repeatTime, const int32_t mask, const int32_t dstRepStride,
                           const int32_t srcBlkStride, const int32_t srcRepStride) {
  npu::reduce_repeats(8, dst, dstRepStride, {src, srcBlkStride, srcRepStride}, mask, repeatTime, 0,
                      std::plus<>());
}

inline void BlockReduceMax(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           const int32_t repeatTime, const int32_t mask, const int32_t dstRepStride,
                           const int32_t srcBlkStride, const int32_t srcRepStride) {
  npu::reduce_repeats(8, dst, dstRepStride, {src, srcBlkStride, srcRepStride}, mask, repeatTime,
                      -INFINITY, npu::larger);
}

inline void Compare(const LocalTensor<uint8_t>& dst, const LocalTensor<float>& src0,
                    const LocalTensor<float>& src1, CMPMODE cmpMode, uint32_t count) {
  npu::issue(PIPE_V, npu::cost::kSimple * npu::cost::steps(count, 64));
  const float *a = src0.in(npu::kUB).read(0, count), *b = src1.in(npu::kUB).read(0, count);
  npu::compare(dst, a, [b](uint32_t i) { return b[i]; }, cmpMode, count);
}

template <class T>
void CompareScalar(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                   CMPMODE cmpMode, uint32_t count) {
  npu::issue(PIPE_V, npu::cost::kSimple * npu::cost::steps(count, 64));
  npu::compare(
      dst, src0.in(npu::kUB).read(0, count), [=](uint32_t) { return src1Scalar; }, cmpMode, count);
}

inline void Select(const LocalTensor<float>& dst, const LocalTensor<uint8_t>& selMask,
                   const LocalTensor<float>& src0, const LocalTensor<float>& src1, SELMODE selMode,
                   uint32_t count) {
  npu::expect(selMode == SELMODE::VSEL_TENSOR_TENSOR_MODE, "an invalid selection mode");
  npu::issue(PIPE_V, npu::cost::kSimple * npu::cost::steps(count, 64));
  npu::select(
      dst, selMask, src0, [b = src1.in(npu::kUB).read(0, count)](uint32_t i) { return b[i]; },
      count);
}

template <class T>
void Select(const LocalTensor<T>& dst, const LocalTensor<uint8_t>& selMask,
            const LocalTensor<T>& src0, T src1, SELMODE selMode, uint32_t count) {
  npu::expect(selMode == SELMODE::VSEL_TENSOR_SCALAR_MODE, "an invalid selection mode");
  npu::issue(PIPE_V, npu::cost::kSimple * npu::cost::steps(count, 64));
  npu::select(dst, selMask, src0, [=](uint32_t) { return src1; }, count);
}

}  // namespace AscendC
