#pragma once

#include <type_traits>

#include "machine.h"
#include "tests/emulators/floats.h"

// Without operators: a kernel has no scalar arithmetic on them.
using half = emulator::Half;
using bfloat16_t = emulator::BFloat16;

namespace npu {

template <class T, class... Allowed>
constexpr bool is_one_of = (std::is_same_v<T, Allowed> || ...);

template <class T>
float widened(T x) {
  if constexpr (is_one_of<T, half, bfloat16_t>) {
    return x.value();
  } else {
    return x;
  }
}

template <class T>
T narrowed(float x) {
  if constexpr (is_one_of<T, half, bfloat16_t>) {
    return T::from(x);
  } else {
    return x;
  }
}

template <class T>
struct Typed {
  View view;

  const T* read(size_t first, size_t count) const {
    return reinterpret_cast<T*>(npu::read(view, first * sizeof(T), count * sizeof(T)));
  }
  T* write(size_t first, size_t count) const {
    return reinterpret_cast<T*>(npu::write(view, first * sizeof(T), count * sizeof(T)));
  }
  const Typed& in(Memory memory, size_t alignment = 32) const {
    expect(view.memory == memory, "an operand is in the wrong memory");
    expect(reinterpret_cast<uintptr_t>(view.at) % alignment == 0, "a misaligned operand");
    return *this;
  }
};

}  // namespace npu

namespace AscendC {

template <class T>
struct LocalTensor : npu::Typed<T> {
  LocalTensor operator[](uint32_t offset) const {
    return {{{this->view.memory, this->view.at + offset * sizeof(T), this->view.end}}};
  }
  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return {{this->view}};
  }
  T GetValue(uint32_t index) const {
    npu::issue(PIPE_S, 0);
    return *this->in(npu::kUB, sizeof(T)).read(index, 1);
  }
  void SetValue(uint32_t index, T value) const {
    npu::issue(PIPE_S, 0);
    *this->in(npu::kUB, sizeof(T)).write(index, 1) = value;
  }
};

// Its scalar accesses go through a cache that is not coherent, a whole line at a time.
template <class T>
struct GlobalTensor : npu::Typed<T> {
  void SetGlobalBuffer(T* buffer) { this->view.at = reinterpret_cast<char*>(buffer); }

  T GetValue(uint64_t offset) const {
    npu::expect(npu::is_fresh(this->view.at + offset * sizeof(T)), "a scalar read may be stale");
    npu::issue(PIPE_S, 0);
    return *this->in(npu::kGM, sizeof(T)).read(offset, 1);
  }
  void SetValue(uint64_t offset, T value) {
    T* at = reinterpret_cast<T*>(this->view.at) + offset;
    npu::issue(PIPE_S, 0);
    npu::write({}, reinterpret_cast<uintptr_t>(at) / 64 * 64, 64);
    *at = value;
  }
};

enum class CacheLine { SINGLE_CACHE_LINE };
enum class DcciDst { CACHELINE_OUT };

template <class T, CacheLine, DcciDst>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& dst) {
  npu::invalidate_line(dst.view.at);
}

}  // namespace AscendC
