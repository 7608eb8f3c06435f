// The cube core's instructions, for 16-bit operands. A fractal is 16x16 elements.
#pragma once

#include <algorithm>
#include <vector>

#include "tensors.h"

enum class QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace npu {

// A 16-bit field. The real constructors would silently cut a larger number.
struct Field {
  size_t value;

  Field(int64_t given = 0) : value(given) {
    expect(given >= 0 && given <= 65535, "a 16-bit field is out of range");
  }
  operator size_t() const { return value; }
};

constexpr size_t kFractal = 256;

// In L1 and L0C, columns come in strips of 16, each of `height` rows.
inline size_t in_strips(size_t row, size_t col, size_t height) {
  return (col / 16 * height + row) * 16 + col % 16;
}

}  // namespace npu

namespace AscendC {

struct Nd2NzParams {
  Nd2NzParams(npu::Field ndNum, npu::Field nValue, npu::Field dValue,
              npu::Field /*srcNdMatrixStride*/, npu::Field srcDValue, npu::Field dstNzC0Stride,
              npu::Field dstNzNStride, npu::Field /*dstNzMatrixStride*/)
      : rows(nValue), cols(dValue), stride(srcDValue), height(dstNzC0Stride) {
    npu::expect(ndNum == 1 && dstNzNStride == 1 && dValue % 16 == 0,
                "only one dense matrix of whole strips is emulated");
  }
  size_t rows, cols, stride, height;
};

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& p) {
  static_assert(sizeof(T) == 2);
  npu::issue(PIPE_MTE2, npu::cost::copy(p.rows * p.cols * sizeof(T)));
  std::vector<const T*> rows(p.rows);
  for (size_t row = 0; row < p.rows; ++row) rows[row] = src.read(row * p.stride, p.cols);
  for (size_t col = 0; col < p.cols; col += 16) {
    T* strip = dst.in(npu::kL1).write(npu::in_strips(0, col, p.height), 16 * p.rows);
    for (const T* row : rows) strip = std::copy_n(row + col, 16, strip);
  }
}

template <class T>
struct InitConstValueParams {
  InitConstValueParams(npu::Field repeatTimes, npu::Field blockNum, npu::Field /*dstGap*/,
                       T initValue)
      : blocks(blockNum), value(initValue) {
    npu::expect(repeatTimes == 1 && blockNum <= 32767, "only one repeat is emulated");
  }
  size_t blocks;
  T value;
};

template <class T>
void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<T>& p) {
  npu::issue(PIPE_MTE2, npu::cost::copy(p.blocks * 32));
  const size_t count = p.blocks * 32 / sizeof(T);
  std::fill_n(dst.in(npu::kL1).write(0, count), count, p.value);
}

struct LoadData2DParams {
  LoadData2DParams(npu::Field startIndex, npu::Field repeatTimes, npu::Field srcStride,
                   uint8_t /*sid*/, npu::Field dstGap, bool ifTranspose, uint8_t /*addrMode*/)
      : start(startIndex),
        repeats(repeatTimes),
        stride(srcStride),
        gap(dstGap),
        transposes(ifTranspose) {
    npu::expect(repeats <= 255, "an 8-bit field is out of range");
  }
  size_t start, repeats, stride, gap;
  bool transposes;
};

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& p) {
  static_assert(sizeof(T) == 2);
  dst.in(dst.view.memory == npu::kL0B ? npu::kL0B : npu::kL0A, 512);
  const auto cycles =
      dst.view.memory == npu::kL0B ? npu::cost::load_to_l0b : npu::cost::load_to_l0a;
  npu::issue(PIPE_MTE1, cycles(p.repeats * npu::kFractal * sizeof(T)));
  for (size_t i = 0; i < p.repeats; ++i) {
    const T* from = src.in(npu::kL1).read((p.start + i * p.stride) * npu::kFractal, npu::kFractal);
    T* to = dst.write(i * (1 + p.gap) * npu::kFractal, npu::kFractal);
    for (size_t e = 0; e < npu::kFractal; ++e)
      to[e] = from[p.transposes ? e % 16 * 16 + e / 16 : e];
  }
}

struct MmadParams {
  npu::Field m, n, k;
  bool cmatrixInitVal = true;
};

// L0A holds fractals [M][K] of [m][k], and L0B fractals [K][N] of [n][k].
template <class T>
void Mmad(const LocalTensor<float>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter,
          const MmadParams& p) {
  static_assert(npu::is_one_of<T, half, bfloat16_t>, "no product of this type");
  const size_t m = p.m, n = p.n, k = p.k;
  npu::expect((m | n | k) % 16 == 0 && std::max({m, n, k}) <= 4095,
              "a product is not padded to 16");
  if (m / 16 * (n / 16) >= 10) npu::barrier(PIPE_M);  // Only small products overtake each other.
  npu::issue(PIPE_M, npu::cost::product(m, n, k));
  const T *a = fm.in(npu::kL0A, 512).read(0, m * k), *b = filter.in(npu::kL0B, 512).read(0, k * n);
  float* c = dst.in(npu::kL0C, 1024).write(0, m * n);
  std::vector<float> right(k * n), row(n);
  for (size_t i = 0; i < k; ++i) {
    for (size_t j = 0; j < n; ++j) right[i * n + j] = b[npu::in_strips(j, i, n)].value();
  }
  for (size_t r = 0; r < m; ++r) {
    for (size_t j = 0; j < n; ++j) row[j] = p.cmatrixInitVal ? 0 : c[npu::in_strips(r, j, m)];
    for (size_t i = 0; i < k; ++i) {
      const float left = a[r / 16 * 16 * k + npu::in_strips(r % 16, i, 16)].value();
      for (size_t j = 0; j < n; ++j) row[j] += left * right[i * n + j];
    }
    for (size_t j = 0; j < n; ++j) c[npu::in_strips(r, j, m)] = row[j];
  }
}

struct FixpipeParamsV220 {
  FixpipeParamsV220(npu::Field nSize, npu::Field mSize, npu::Field srcStride, uint32_t dstStride,
                    bool reluEn)
      : cols(nSize), rows(mSize), height(srcStride), stride(dstStride) {
    npu::expect(cols % 16 == 0 && rows > 0 && !reluEn, "a Fixpipe's field is out of range");
  }
  size_t cols, rows, height, stride;
  QuantMode_t quantPre = QuantMode_t::NoQuant;
};

template <class T>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<float>& src,
             const FixpipeParamsV220& p) {
  constexpr QuantMode_t kMode = std::is_same_v<T, half>         ? QuantMode_t::F322F16
                                : std::is_same_v<T, bfloat16_t> ? QuantMode_t::F322BF16
                                                                : QuantMode_t::NoQuant;
  npu::expect(p.quantPre == kMode, "a Fixpipe's mode does not fit its target");
  npu::issue(PIPE_FIX, npu::cost::copy(p.rows * p.cols * sizeof(T)));
  const float* c = src.in(npu::kL0C, 64).read(0, p.cols * p.height);
  for (size_t r = 0; r < p.rows; ++r) {
    T* row = dst.write(r * p.stride, p.cols);
    for (size_t j = 0; j < p.cols; ++j)
      row[j] = npu::narrowed<T>(c[npu::in_strips(r, j, p.height)]);
  }
}

}  // namespace AscendC
