// Copies between global memory and the unified buffer.
#pragma once

#include <cstring>

#include "tensors.h"

namespace AscendC {

struct DataCopyExtParams {
  uint16_t blockCount;
  uint32_t blockLen, srcStride, dstStride, rsv;
};

template <class T>
struct DataCopyPadExtParams {
  bool isPad;
  uint8_t leftPadding, rightPadding;
  T paddingValue;
};

}  // namespace AscendC

namespace npu {

// The strides are gaps: bytes in global memory, and blocks of 32 in the buffer.
template <class T>
size_t padded_row(const AscendC::DataCopyExtParams& p) {
  expect(p.blockCount <= 4095 && p.blockLen <= 2097151 && p.blockLen % sizeof(T) == 0,
         "a copy's field is out of range");
  return (p.blockLen + 31) / 32 * 32;
}

}  // namespace npu

namespace AscendC {

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& p,
                 const DataCopyPadExtParams<T>& pad) {
  npu::expect(!pad.isPad && !pad.leftPadding && !pad.rightPadding, "padding is not emulated");
  const size_t row = npu::padded_row<T>(p);
  npu::issue(PIPE_MTE2, npu::cost::copy(p.blockCount * row));
  for (size_t i = 0; i < p.blockCount; ++i) {
    const char* from = npu::read(src.view, i * (size_t{p.blockLen} + p.srcStride), p.blockLen);
    char* to = npu::write(dst.in(npu::kUB).view, i * (row + 32 * p.dstStride), row);
    std::memset(to, 0xff, row);  // The chip leaves garbage in the rest of the last block.
    std::memcpy(to, from, p.blockLen);
  }
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& p) {
  const size_t row = npu::padded_row<T>(p);
  npu::issue(PIPE_MTE3, npu::cost::copy(p.blockCount * row));
  for (size_t i = 0; i < p.blockCount; ++i) {
    const char* from = npu::read(src.in(npu::kUB).view, i * (row + 32 * p.srcStride), p.blockLen);
    std::memcpy(npu::write(dst.view, i * (size_t{p.blockLen} + p.dstStride), p.blockLen), from,
                p.blockLen);
  }
}

// The chip would silently round the count down.
template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t count) {
  npu::expect(count * sizeof(T) % 32 == 0, "a DataCopy of a partial block");
  DataCopyPad(dst, src, {1, uint32_t(count * sizeof(T)), 0, 0, 0}, {});
}

}  // namespace AscendC
