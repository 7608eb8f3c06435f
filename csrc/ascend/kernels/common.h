// Addresses, scalars and shares of work, as every kind of core sees them.
#pragma once

#include "kernel_operator.h"

#include "ascend/arguments.h"
#include "core/rule.h"

namespace msf::ascend {

using namespace AscendC;

__aicore__ inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
__aicore__ inline int64_t clamped(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : lesser(x, high);
}
__aicore__ inline int64_t tiles_in(int64_t count, int64_t tile) {
  return (count + tile - 1) / tile;
}
__aicore__ inline int32_t round_up(int32_t count, int32_t step) {
  return (count + step - 1) / step * step;
}

__aicore__ inline DType dtype_of(const MsfSpan& span) { return static_cast<DType>(span.dtype); }

__aicore__ inline int32_t width_of(const MsfSpan& span) {
  const DType dtype = dtype_of(span);
  if (dtype == DType::F32 || dtype == DType::I32) return 4;
  return dtype == DType::I64 ? 8 : dtype == DType::Bool || dtype == DType::I8 ? 1 : 2;
}

__aicore__ inline MsfSpan offset(const MsfSpan& span, int64_t elements) {
  return {span.address + elements * width_of(span), span.dtype};
}

template <class T>
__aicore__ inline GlobalTensor<T> global(uint64_t address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

// A setting that an earlier kernel may have written. The scalar cache does not notice that.
template <class T>
__aicore__ inline T setting(uint64_t address, int64_t index = 0) {
  const GlobalTensor<T> value = global<T>(address + index * sizeof(T));
  DataCacheCleanAndInvalid<T, CacheLine::SINGLE_CACHE_LINE, DcciDst::CACHELINE_OUT>(value);
  return value.GetValue(0);
}

// Holds the second pipe until the first has done all that it was given.
template <HardEvent kEvent>
__aicore__ inline void order() {
  const TEventID id = GetTPipePtr()->FetchEventID(kEvent);
  SetFlag<kEvent>(id);
  WaitFlag<kEvent>(id);
}

struct Share {
  int64_t begin, end;
};

__aicore__ inline Share share_of(const MsfSplit& split, int64_t core) {
  const int64_t longer = split.count - split.each * split.cores;
  const int64_t begin = core * split.each + lesser(core, longer);
  return {begin, begin + split.each + (core < longer ? 1 : 0)};
}

// `count` rows of `width` elements in global memory, `stride` elements apart.
struct Rows {
  MsfSpan first;
  int64_t stride;
  int32_t count, width;
};

}  // namespace msf::ascend

// For the rules of core, which find these beside the types of their arguments.
__aicore__ inline float value_of(const MsfNumber& number) {
  return msf::ascend::setting<float>(number.address);
}
__aicore__ inline bool is_given(const MsfNumber& number) { return number.address != 0; }
__aicore__ inline int64_t value_of(const MsfInteger& integer) {
  return msf::ascend::setting<int64_t>(integer.address);
}
__aicore__ inline float value_of(const MsfPerTensor& numbers, int64_t tensor) {
  return msf::ascend::setting<float>(numbers.address, tensor * numbers.stride);
}
