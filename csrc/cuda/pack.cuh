// A few neighbouring elements, moved in accesses of up to 16 bytes and computed on as floats.
#pragma once

#include <cstring>

#include "cuda/launch.cuh"

namespace msf::cuda {

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  static constexpr int kWidth = N;
  T values[N];

  MSF_DEVICE T& operator[](int i) { return values[i]; }
  MSF_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N>
using Floats = Pack<float, N>;

// Calls body(0) to body(N - 1), unrolled, so that what it indexes stays in registers.
template <int N, class Body>
MSF_DEVICE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) body(i);
}

template <class To, class From>
MSF_DEVICE To same_bits(const From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

MSF_DEVICE float widen(float x) { return x; }
MSF_DEVICE float widen(__half x) { return __half2float(x); }
MSF_DEVICE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

template <class T, int N>
MSF_DEVICE Floats<N> widen(const Pack<T, N> pack) {
  Floats<N> wide;
  unrolled<N>([&](int i) { wide[i] = widen(pack[i]); });
  return wide;
}

// One instruction rounds two values.
MSF_DEVICE void narrow_pair(float a, float b, __half* to) {
  const __half2 pair = __floats2half2_rn(a, b);
  to[0] = pair.x, to[1] = pair.y;
}

MSF_DEVICE void narrow_pair(float a, float b, __nv_bfloat16* to) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(a, b);
  to[0] = pair.x, to[1] = pair.y;
}

template <class T, int N>
MSF_DEVICE Pack<T, N> narrow(const Floats<N> wide) {
  if constexpr (std::is_same_v<T, float>) {
    return wide;
  } else if constexpr (N == 1) {
    return {{narrow<T>(Floats<2>{{wide[0], 0}})[0]}};
  } else {
    Pack<T, N> pack;
    unrolled<N / 2>([&](int i) { narrow_pair(wide[2 * i], wide[2 * i + 1], &pack[2 * i]); });
    return pack;
  }
}

template <int N, class T>
MSF_DEVICE Pack<T, N>& pack_at(T* address) {
  return *reinterpret_cast<Pack<T, N>*>(address);
}

template <int N, class T>
MSF_DEVICE const Pack<T, N>& pack_at(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

// As words, or nvcc may split the load into one for every few elements.
template <int N, class T>
MSF_DEVICE Pack<T, N> load_words(const T* from) {
  const auto words = pack_at<N * sizeof(T) / 4>(reinterpret_cast<const uint32_t*>(from));
  Pack<T, N> pack;
  memcpy(&pack, &words, sizeof pack);
  return pack;
}

// Calls body(T) for a float dtype, so that a whole loop of loads stands behind one branch.
template <class Body>
MSF_DEVICE void with_float_type(DType dtype, Body body) {
  if (dtype == DType::F32) return body(float{});
  if (dtype == DType::F16) return body(__half{});
  body(__nv_bfloat16{});
}

// Rounds to T, and writes to global memory in stores that nvcc cannot split.
template <class T, int N>
MSF_DEVICE void store_whole(T* to, const Floats<N> wide) {
  const Pack<T, N> pack = narrow<T>(wide);
  if constexpr (sizeof pack < 16) {
    pack_at<N>(to) = pack;
  } else {
    constexpr int kParts = sizeof pack / 16;
    const auto parts = same_bits<Pack<Pack<uint32_t, 4>, kParts>>(pack);
    unrolled<kParts>([&](int i) { store_words(to + i * N / kParts, parts[i].values); });
  }
}

// With the dtype known only at run time. The branch is the same in every thread.
template <int N>
MSF_DEVICE Floats<N> load(Span span, int64_t i) {
  if (span.dtype == DType::F32) return pack_at<N>(span.as<float>() + i);
  if (span.dtype == DType::F16) return widen(pack_at<N>(span.as<__half>() + i));
  return widen(pack_at<N>(span.as<__nv_bfloat16>() + i));
}

template <int N>
MSF_DEVICE Floats<N> load_or(Span span, int64_t i, float absent) {
  if (span) return load<N>(span, i);
  Floats<N> same;
  unrolled<N>([&](int lane) { same[lane] = absent; });
  return same;
}

template <int N>
MSF_DEVICE void store(Span span, int64_t i, const Floats<N> wide) {
  if (span.dtype == DType::F32) {
    pack_at<N>(span.as<float>() + i) = wide;
  } else if (span.dtype == DType::F16) {
    pack_at<N>(span.as<__half>() + i) = narrow<__half>(wide);
  } else {
    pack_at<N>(span.as<__nv_bfloat16>() + i) = narrow<__nv_bfloat16>(wide);
  }
}

template <class... Spans>
MSF_INLINE bool are_aligned(Spans... spans) {
  return (reinterpret_cast<uintptr_t>(spans.data) | ...) % 16 == 0;
}

template <class T, int N>
struct Packing {
  using Element = T;
  static constexpr int kWidth = N;
};

// Calls body(Packing) for the dtype: 16 bytes wide if every row is aligned, else one element.
template <class Body>
void with_packing(DType dtype, int64_t cols, bool is_aligned, Body body) {
  const auto of = [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = 16 / sizeof(T);
    is_aligned&& cols % kWidth == 0 ? body(Packing<T, kWidth>{}) : body(Packing<T, 1>{});
  };
  dtype == DType::F32 ? of(float{}) : dtype == DType::F16 ? of(__half{}) : of(__nv_bfloat16{});
}

}  // namespace msf::cuda
