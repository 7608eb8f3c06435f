// The vector pipe. Only the types that the kernels use are allowed: in particular the chip has no
// arithmetic on bfloat16.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "tensors.h"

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

struct BrcbRepeatParams {
  BrcbRepeatParams(uint16_t dstBlk, uint16_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}
  uint16_t dstBlkStride, dstRepStride;
};

}  // namespace AscendC

namespace npu {

template <class T, class U>
void expect_no_partial_overlap(const Typed<T>& dst, const Typed<U>& src, size_t count) {
  const char *a = dst.view.at, *b = src.view.at;
  const bool is_apart = a + count * sizeof(T) <= b || b + count * sizeof(U) <= a;
  expect(is_apart || (a == b && sizeof(T) == sizeof(U)), "operands overlap partly");
}

// dst[i] = f(sources[i]...)
template <class T, class F, class... U>
void map(const Typed<T>& dst, int32_t count, F f, const Typed<U>&... sources) {
  expect(count >= 0, "a negative count");
  (expect_no_partial_overlap(dst, sources, count), ...);
  issue(PIPE_V);
  [&](const auto*... in) {
    T* out = dst.in(kUB).write(0, count);
    for (int32_t i = 0; i < count; ++i) out[i] = f(in[i]...);
  }(sources.in(kUB).read(0, count)...);
}

template <class F>
void map_repeats(const Typed<float>* const (&operands)[3], uint64_t mask, uint8_t repeats,
                 const AscendC::BinaryRepeatParams& p, F f) {
  expect(mask == 64 && p.block[0] == 1 && p.block[1] == 1 && p.block[2] <= 1,
         "only whole repeats of dense or broadcast blocks are emulated");
  issue(PIPE_V);
  for (size_t r = 0; r < repeats; ++r) {
    const size_t b_count = p.block[2] ? 64 : 8;
    const float* a = operands[1]->in(kUB).read(8 * r * p.repeat[1], 64);
    const float* b = operands[2]->in(kUB).read(8 * r * p.repeat[2], b_count);
    float* out = operands[0]->in(kUB).write(8 * r * p.repeat[0], 64);
    for (size_t i = 0; i < 64; ++i) out[i] = f(a[i], b[i & (b_count - 1)]);
  }
}

// A tree over each repeat.
template <class F>
void reduce_repeats(const Typed<float>& dst, const Typed<float>& src, int32_t mask, int32_t repeats,
                    int32_t dst_stride, int32_t block_stride, int32_t src_stride, float neutral,
                    F f) {
  expect(mask >= 1 && mask <= 64 && repeats >= 0 && repeats <= 255,
         "a reduction's field is out of range");
  expect(dst_stride == 1 && block_stride == 1, "only dense reductions are emulated");
  issue(PIPE_V);
  float results[255], lanes[64];
  for (int32_t r = 0; r < repeats; ++r) {
    std::fill(std::copy_n(src.in(kUB).read(8 * r * src_stride, mask), mask, lanes), lanes + 64,
              neutral);
    for (int width = 32; width > 0; width /= 2) {
      for (int i = 0; i < width; ++i) lanes[i] = f(lanes[2 * i], lanes[2 * i + 1]);
    }
    results[r] = lanes[0];
  }
  std::copy_n(results, repeats, dst.in(kUB, sizeof(float)).write(0, repeats));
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

#define BINARY(Name, f)                                                                        \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, \
            const int32_t& count) {                                                            \
    ARITHMETIC(T);                                                                             \
    npu::map(dst, count, [](T a, T b) { return f(a, b); }, src0, src1);                        \
  }                                                                                            \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, \
            uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {       \
    npu::map_repeats({&dst, &src0, &src1}, mask, repeatTime, params, f);                       \
  }

#define WITH_SCALAR(Name, f)                                                            \
  template <class T>                                                                    \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue, \
            const int32_t& count) {                                                     \
    ARITHMETIC(T);                                                                      \
    npu::map(dst, count, [b = scalarValue](T a) { return f(a, b); }, src);              \
  }

#define UNARY(Name, value)                                                                \
  template <class T>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) { \
    static_assert(std::is_same_v<T, float>, "no arithmetic on this type");                \
    npu::map(dst, count, [](T x) { return value; }, src);                                 \
  }

BINARY(Add, std::plus<>())
BINARY(Sub, std::minus<>())
BINARY(Mul, std::multiplies<>())
BINARY(Div, std::divides<float>())
BINARY(Max, npu::larger)
WITH_SCALAR(Adds, std::plus<>())
WITH_SCALAR(Muls, std::multiplies<>())
WITH_SCALAR(Maxs, npu::larger)
WITH_SCALAR(Mins, npu::smaller)
UNARY(Abs, std::fabs(x))
UNARY(Exp, std::exp(x))
UNARY(Sqrt, x > 0 ? std::sqrt(x) : NAN)  // Not specified at 0.

#undef UNARY
#undef WITH_SCALAR
#undef BINARY

template <class T>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
          const int32_t& count) {
  ARITHMETIC(T);
  npu::map(dst, count, [x = scalarValue](T sum, T a) { return sum + a * x; }, dst, src);
}

template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, const int32_t& count) {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4);
  npu::map(dst, count, [x = scalarValue] { return x; });
}

template <class T>
void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count) {
  ARITHMETIC(T);
  npu::map(dst, count, [next = firstValue]() mutable { return next++; });
}

#undef ARITHMETIC

template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint32_t count) {
  constexpr bool kNarrows = std::is_same_v<U, float> && npu::is_one_of<T, half, bfloat16_t>;
  constexpr bool kWidens = (std::is_same_v<T, float> && npu::is_one_of<U, half, bfloat16_t>) ||
                           (std::is_same_v<T, half> && std::is_same_v<U, uint8_t>);
  static_assert(kNarrows || kWidens, "no such cast");
  const bool is_none = roundMode == RoundMode::CAST_NONE;
  npu::expect(kWidens ? is_none : !is_none || std::is_same_v<T, half>, "an invalid rounding mode");
  npu::map(dst, count, [](U x) { return npu::narrowed<T>(npu::widened(x)); }, src);
}

inline void Brcb(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                 const uint8_t repeatTime, const BrcbRepeatParams& params) {
  npu::expect(params.dstBlkStride == 1 && params.dstRepStride == 8,
              "only a dense Brcb is emulated");
  npu::expect(dst.view.end != src.view.end, "operands overlap partly");
  npu::issue(PIPE_V);
  const float* in = src.in(npu::kUB).read(0, 8 * repeatTime);
  float* out = dst.in(npu::kUB).write(0, 64 * repeatTime);
  for (int i = 0; i < 64 * repeatTime; ++i) out[i] = in[i / 8];
}

inline void WholeReduceSum(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           const int32_t mask, const int32_t repeatTime, const int32_t dstRepStride,
                           const int32_t srcBlkStride, const int32_t srcRepStride) {
  npu::reduce_repeats(dst, src, mask, repeatTime, dstRepStride, srcBlkStride, srcRepStride, 0,
                      std::plus<>());
}

inline void WholeReduceMax(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           const int32_t mask, const int32_t repeatTime, const int32_t dstRepStride,
                           const int32_t srcBlkStride, const int32_t srcRepStride,
                           ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  npu::expect(order == ReduceOrder::ORDER_ONLY_VALUE, "indices are not emulated");
  npu::reduce_repeats(dst, src, mask, repeatTime, dstRepStride, srcBlkStride, srcRepStride,
                      -INFINITY, npu::larger);
}

inline void Compare(const LocalTensor<uint8_t>& dst, const LocalTensor<float>& src0,
                    const LocalTensor<float>& src1, CMPMODE cmpMode, uint32_t count) {
  npu::issue(PIPE_V);
  const float *a = src0.in(npu::kUB).read(0, count), *b = src1.in(npu::kUB).read(0, count);
  npu::compare(dst, a, [b](uint32_t i) { return b[i]; }, cmpMode, count);
}

template <class T>
void CompareScalar(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                   CMPMODE cmpMode, uint32_t count) {
  npu::issue(PIPE_V);
  npu::compare(
      dst, src0.in(npu::kUB).read(0, count), [=](uint32_t) { return src1Scalar; }, cmpMode, count);
}

inline void Select(const LocalTensor<float>& dst, const LocalTensor<uint8_t>& selMask,
                   const LocalTensor<float>& src0, const LocalTensor<float>& src1, SELMODE selMode,
                   uint32_t count) {
  npu::expect(selMode == SELMODE::VSEL_TENSOR_TENSOR_MODE, "an invalid selection mode");
  npu::issue(PIPE_V);
  npu::select(
      dst, selMask, src0, [b = src1.in(npu::kUB).read(0, count)](uint32_t i) { return b[i]; },
      count);
}

template <class T>
void Select(const LocalTensor<T>& dst, const LocalTensor<uint8_t>& selMask,
            const LocalTensor<T>& src0, T src1, SELMODE selMode, uint32_t count) {
  npu::expect(selMode == SELMODE::VSEL_TENSOR_SCALAR_MODE, "an invalid selection mode");
  npu::issue(PIPE_V);
  npu::select(dst, selMask, src0, [=](uint32_t) { return src1; }, count);
}

}  // namespace AscendC
