// How a vector instruction walks over its operands: `count` elements in a row, or in repeats of up
// to eight blocks of 32 bytes.
#pragma once

#include <algorithm>
#include <array>

#include "tensors.h"

namespace npu {

template <class... T>
constexpr int kLanes = 256 / std::max({sizeof(T)...});

template <class T, class U>
void expect_no_partial_overlap(const Typed<T>& dst, const Typed<U>& src, size_t count) {
  const char *a = dst.view.at, *b = src.view.at;
  const bool is_apart = a + count * sizeof(T) <= b || b + count * sizeof(U) <= a;
  expect(is_apart || (a == b && sizeof(T) == sizeof(U)), "operands overlap partly");
}

// dst[i] = f(sources[i]...), in `cycles` for each repeat.
template <class T, class F, class... U>
void map(int cycles, const Typed<T>& dst, int32_t count, F f, const Typed<U>&... sources) {
  expect(count >= 0, "a negative count");
  (expect_no_partial_overlap(dst, sources, count), ...);
  issue(PIPE_V, cycles * cost::steps(count, kLanes<T, U...>));
  [&](const auto*... in) {
    T* out = dst.in(kUB).write(0, count);
    for (int32_t i = 0; i < count; ++i) out[i] = f(in[i]...);
  }(sources.in(kUB).read(0, count)...);
}

// Block b of repeat r starts r * repeat_stride + b * block_stride blocks into the tensor.
template <class T>
struct Strided {
  static constexpr int kBlock = 32 / sizeof(T);
  using Lanes = std::array<T, kLanes<T>>;

  Strided(const Typed<T>& tensor, int block_stride, int repeat_stride)
      : tensor(tensor.in(kUB)), block_stride(block_stride), repeat_stride(repeat_stride) {}

  size_t start(int repeat, int block) const {
    return (size_t(repeat) * repeat_stride + block * block_stride) * kBlock;
  }
  const char* address(int repeat, int block) const {
    return tensor.view.at + start(repeat, block) * sizeof(T);
  }

  Lanes read(int repeat, int count) const {
    Lanes lanes{};
    for (int i = 0, run = block_stride == 1 ? count : kBlock; i < count; i += run) {
      const int n = std::min(run, count - i);
      if (block_stride == 0 && i > 0) {
        std::copy_n(&lanes[0], n, &lanes[i]);
      } else {
        std::copy_n(tensor.read(start(repeat, i / kBlock), n), n, &lanes[i]);
      }
    }
    return lanes;
  }
  void write(int repeat, int count, const Lanes& lanes) const {
    for (int i = 0, run = block_stride == 1 ? count : kBlock; i < count; i += run) {
      const int n = std::min(run, count - i);
      std::copy_n(&lanes[i], n, tensor.write(start(repeat, i / kBlock), n));
    }
  }

  Typed<T> tensor;
  int block_stride, repeat_stride;
};

// Within one repeat. One that reads what an earlier repeat wrote is reported as a hazard.
template <class T, class U>
void expect_no_partial_overlap(const Strided<T>& dst, const Strided<U>& src, int repeat,
                               int count) {
  if (dst.tensor.view.end != src.tensor.view.end) return;
  if (sizeof(T) == sizeof(U) && dst.address(repeat, 0) == src.address(repeat, 0) &&
      dst.block_stride == src.block_stride) {
    return;
  }
  for (int i = 0; i * dst.kBlock < count; ++i) {
    for (int j = 0; j * src.kBlock < count; ++j) {
      expect(dst.address(repeat, i) != src.address(repeat, j), "operands overlap partly");
    }
  }
}

// The same for the first `mask` lanes of each repeat.
template <class T, class F, class... U>
void map_repeats(int cycles, const Strided<T>& dst, uint64_t mask, int repeats, F f,
                 const Strided<U>&... sources) {
  expect(mask >= 1 && mask <= kLanes<T, U...>, "a mask is out of range");
  issue(PIPE_V, repeats * std::max({cycles, cost::bank_turns(dst.block_stride),
                                    cost::bank_turns(sources.block_stride)...}));
  for (int r = 0; r < repeats; ++r) {
    (expect_no_partial_overlap(dst, sources, r, mask), ...);
    typename Strided<T>::Lanes out;
    [&](const auto&... in) {
      for (size_t i = 0; i < mask; ++i) out[i] = f(in[i]...);
    }(sources.read(r, mask)...);
    dst.write(r, mask, out);
  }
}

// A tree over each `group` lanes of each repeat. `dst_stride` counts a whole repeat's results.
template <class F>
void reduce_repeats(int group, const Typed<float>& dst, int32_t dst_stride,
                    const Strided<float>& src, int32_t mask, int32_t repeats, float neutral, F f) {
  expect(mask >= 1 && mask <= 64 && repeats >= 0 && repeats <= 255,
         "a reduction's field is out of range");
  const int cycles = group == 64 ? cost::kWholeReduce : cost::kSimple, results = 64 / group;
  issue(PIPE_V, repeats * std::max(cycles, cost::bank_turns(src.block_stride)));
  for (int32_t r = 0; r < repeats; ++r) {
    auto lanes = src.read(r, mask);
    std::fill(lanes.begin() + mask, lanes.end(), neutral);
    for (int width = 32; width >= results; width /= 2) {
      for (int i = 0; i < width; ++i) lanes[i] = f(lanes[2 * i], lanes[2 * i + 1]);
    }
    const int used = cost::steps(mask, group);  // A group without a lane leaves no result.
    std::copy_n(lanes.begin(), used,
                dst.in(kUB, results * sizeof(float)).write(r * dst_stride * results, used));
  }
}

}  // namespace npu
