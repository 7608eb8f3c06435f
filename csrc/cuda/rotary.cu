// A thread takes N pairs of a row, which are two packs in either mode.
#include "core/entry_point.h"
#include "core/rotary.h"
#include "cuda/elementwise.cuh"

namespace msf::cuda {
namespace {

template <int N>
using Pairs = Pack<Pair<float>, N>;

// Moves a thread's pairs, from `first` on, to and from any row.
template <int N>
class Pairing {
 public:
  MSF_DEVICE Pairing(const RotaryRows& p, int64_t first)
      : is_interleaved_(*p.mode),
        cols_(2 * p.pairs),
        low_(is_interleaved_ ? 2 * first : first),
        high_(low_ + (is_interleaved_ ? N : p.pairs)) {}

  MSF_DEVICE Pairs<N> get(Span from, int64_t row) const {
    const Floats<N> low = load<N>(from, row * cols_ + low_);
    const Floats<N> high = load<N>(from, row * cols_ + high_);
    const auto both = [&](int i) { return i < N ? low[i % N] : high[i % N]; };
    Pairs<N> pairs;
    unrolled<N>([&](int i) {
      pairs[i] = {is_interleaved_ ? both(2 * i) : both(i),
                  is_interleaved_ ? both(2 * i + 1) : both(N + i)};
    });
    return pairs;
  }

  MSF_DEVICE void put(Span to, int64_t row, const Pairs<N> pairs) const {
    const auto in_turn = [&](int i) { return i % 2 ? float{pairs[i / 2].b} : pairs[i / 2].a; };
    Floats<N> low, high;
    unrolled<N>([&](int i) {
      low[i] = is_interleaved_ ? in_turn(i) : pairs[i].a;
      high[i] = is_interleaved_ ? in_turn(N + i) : pairs[i].b;
    });
    store(to, row * cols_ + low_, low);
    store(to, row * cols_ + high_, high);
  }

 private:
  bool is_interleaved_;
  int64_t cols_, low_, high_;
};

template <int N, bool kIsTransposed>
__global__ void rotary_kernel(const Rotation<kIsTransposed> p) {
  const int64_t first = own_pack<N>(), row = first / p.pairs;
  if (row >= p.rows) return;
  const Pairing<N> pairing(p, first % p.pairs);
  const int64_t table = p.table_row(row);
  Pairs<N> x = pairing.get(p.x, row);
  const Pairs<N> cos = pairing.get(p.cos, table), sin = pairing.get(p.sin, table);
  unrolled<N>([&](int i) { x[i] = rotate<kIsTransposed>(x[i], cos[i], sin[i]); });
  pairing.put(p.y, row, x);
}

// A thread adds up all that one pair of the tables gets, and so in a fixed order.
__global__ void rotary_table_grad_kernel(const RotaryTableGrad p) {
  const int64_t pair = own_pack<1>(), table = pair / p.pairs;
  if (table >= p.table_rows) return;
  const Pairing<1> pairing(p, pair % p.pairs);
  Pairs<1> dcos{}, dsin{};
  for (int64_t n = 0; n < p.rows / p.table_rows; ++n) {
    const int64_t row = p.reader(table, n);
    add_table_gradients(pairing.get(p.x, row)[0], pairing.get(p.dy, row)[0], dcos[0], dsin[0]);
  }
  pairing.put(p.dcos, table, dcos);
  pairing.put(p.dsin, table, dsin);
}

template <bool kIsTransposed>
void rotate_all(const Rotation<kIsTransposed>& p, void* stream) {
  with_packing(p.x.dtype, p.pairs, are_aligned(p.x, p.cos, p.sin, p.y), [&](auto packing) {
    constexpr int N = decltype(packing)::kWidth;
    launch(rotary_kernel<N, kIsTransposed>, over_packs(p.rows * p.pairs / N), stream, p);
  });
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const Rotary& p, void* stream) { cuda::rotate_all(p, stream); }
void msf::backend::run(const RotaryGrad& p, void* stream) { cuda::rotate_all(p, stream); }

void msf::backend::run(const RotaryTableGrad& p, void* stream) {
  using namespace cuda;
  launch(rotary_table_grad_kernel, over_packs(p.table_rows * p.pairs), stream, p);
}

MSF_ENTRY_POINT(Rotary)
MSF_ENTRY_POINT(RotaryGrad)
MSF_ENTRY_POINT(RotaryTableGrad)
