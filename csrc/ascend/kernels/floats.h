// Arithmetic on floats in a vector core's buffer. Each operation sets `*this`, and ends in the
// barrier that whatever uses it would need.
#pragma once

#include "ascend/kernels/common.h"

namespace msf::ascend {

constexpr int32_t kBlock = 8, kRepeat = 64;  // In floats: 32 and 256 bytes.

struct Floats {
  using Self = const Floats&;
  LocalTensor<float> at;
  int32_t count;

  __aicore__ inline Floats first(int64_t n) const { return {at, static_cast<int32_t>(n)}; }

  __aicore__ inline Self done() const {
    PipeBarrier<PIPE_V>();
    return *this;
  }

  __aicore__ inline Self fill(float x) const { return Duplicate(at, x, count), done(); }
  __aicore__ inline Self add(Self a, Self b) const { return Add(at, a.at, b.at, count), done(); }
  __aicore__ inline Self sub(Self a, Self b) const { return Sub(at, a.at, b.at, count), done(); }
  __aicore__ inline Self mul(Self a, Self b) const { return Mul(at, a.at, b.at, count), done(); }
  __aicore__ inline Self div(Self a, Self b) const { return Div(at, a.at, b.at, count), done(); }
  __aicore__ inline Self max(Self a, Self b) const { return Max(at, a.at, b.at, count), done(); }
  __aicore__ inline Self add(Self a, float x) const { return Adds(at, a.at, x, count), done(); }
  __aicore__ inline Self mul(Self a, float x) const { return Muls(at, a.at, x, count), done(); }
  __aicore__ inline Self max(Self a, float x) const { return Maxs(at, a.at, x, count), done(); }
  __aicore__ inline Self min(Self a, float x) const { return Mins(at, a.at, x, count), done(); }
  __aicore__ inline Self abs(Self a) const { return Abs(at, a.at, count), done(); }
  __aicore__ inline Self exp(Self a) const { return Exp(at, a.at, count), done(); }
  __aicore__ inline Self sqrt(Self a) const { return Sqrt(at, a.at, count), done(); }
  __aicore__ inline Self copy(Self a) const { return mul(a, 1.0f); }

  // These use the value that is there.
  __aicore__ inline Self plus(Self b) const { return add(*this, b); }
  __aicore__ inline Self plus(float x) const { return add(*this, x); }
  __aicore__ inline Self plus(Self b, float factor) const {
    return Axpy(at, b.at, factor, count), done();
  }
  __aicore__ inline Self times(Self b) const { return mul(*this, b); }
  __aicore__ inline Self times(float x) const { return mul(*this, x); }
};

// One bit for each float. A comparison covers whole repeats, and the bits past `count` go unused.
struct Condition {
  LocalTensor<uint8_t> bits;

  __aicore__ inline const Condition& where(const Floats& a, CMPMODE is, float x) const {
    CompareScalar(bits, a.at, x, is, tiles_in(a.count, kRepeat) * kRepeat);
    return a.done(), *this;
  }
  __aicore__ inline const Condition& where(const Floats& a, CMPMODE is, const Floats& b) const {
    Compare(bits, a.at, b.at, is, tiles_in(a.count, kRepeat) * kRepeat);
    return a.done(), *this;
  }

  __aicore__ inline void pick(const Floats& to, const Floats& yes, const Floats& no) const {
    Select(to.at, bits, yes.at, no.at, SELMODE::VSEL_TENSOR_TENSOR_MODE, to.count);
    to.done();
  }
  __aicore__ inline void keep(const Floats& x, float otherwise) const {
    Select(x.at, bits, x.at, otherwise, SELMODE::VSEL_TENSOR_SCALAR_MODE, x.count);
    x.done();
  }
};

// Floats as the V of a rule in core: each of the operators that core/rule.h lists is one
// operation.
struct WholeTile {
  Floats floats;
  Condition test{};  // Only `follow` needs it.

  struct Scaled {
    const Floats& x;
    float factor;
  };
  struct Quotient {
    const Floats &x, &y;
  };

  __aicore__ inline Quotient operator/(const WholeTile& y) const { return {floats, y.floats}; }
  __aicore__ inline void operator=(const Quotient& q) { floats.div(q.x, q.y); }
  __aicore__ inline Scaled operator*(float factor) const { return {floats, factor}; }
  __aicore__ inline void operator=(const WholeTile& y) { floats.copy(y.floats); }
  __aicore__ inline void operator=(const Scaled& y) { floats.mul(y.x, y.factor); }
  __aicore__ inline void operator+=(const Scaled& y) { floats.plus(y.x, y.factor); }
  __aicore__ inline void operator+=(float a) { floats.plus(a); }
  __aicore__ inline void operator*=(const WholeTile& y) { floats.times(y.floats); }
  __aicore__ inline void operator*=(float a) { floats.times(a); }
};

// Sqrt is not specified at 0.
__aicore__ inline void take_root(WholeTile& x) { x.floats.sqrt(x.floats.max(x.floats, kSmallest)); }

// As in core/rule.h.
__aicore__ inline void follow(WholeTile& shadow, const WholeTile& x, float rate,
                              WholeTile& scratch) {
  if (rate == 1) return shadow = x;
  const Floats &old = shadow.floats, &given = x.floats;
  const Floats mixed = scratch.floats.first(old.count).sub(given, old).times(rate).plus(old);
  shadow.test.where(old, CMPMODE::EQ, given).pick(old, old, mixed);
}

}  // namespace msf::ascend
