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

  // The two packs as they lie. Nothing waits for them until they are paired.
  template <class T>
  MSF_DEVICE Pack<Pack<T, N>, 2> fetch(Span from, int64_t row) const {
    const T* start = from.as<T>() + row * cols_;
    if constexpr (N == 1) {
      return {{{start[low_]}, {start[high_]}}};
    } else {
      return {{load_words<N>(start + low_), load_words<N>(start + high_)}};
    }
  }

  MSF_DEVICE Pairs<N> get(Span from, int64_t row) const {
    Pack<Floats<N>, 2> wide;
    with_float_type(from.dtype, [&](auto element) {
      const auto packs = fetch<decltype(element)>(from, row);
      wide = {{widen(packs[0]), widen(packs[1])}};
    });
    return paired(wide);
  }

  template <class T>
  MSF_DEVICE Pairs<N> paired(const Pack<Pack<T, N>, 2> packs) const {
    const Floats<N> low = widen(packs[0]), high = widen(packs[1]);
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
    with_float_type(to.dtype, [&](auto element) {
      auto* start = to.as<decltype(element)>() + row * cols_;
      store_whole(start + low_, low);
      store_whole(start + high_, high);
    });
  }

 private:
  bool is_interleaved_;
  int64_t cols_, low_, high_;
};

template <class T, int N, bool kIsTransposed>
__global__ void rotary_kernel(const Rotation<kIsTransposed> p) {
  const int64_t first = own_pack<N>(), row = first / p.pairs;
  if (row >= p.rows) return;
  const Pairing<N> pairing(p, first % p.pairs);
  const auto packs = pairing.template fetch<T>(p.x, row);
  const int64_t table = p.table_row(row);
  const Pairs<N> cos = pairing.get(p.cos, table), sin = pairing.get(p.sin, table);
  Pairs<N> x = pairing.paired(packs);
  unrolled<N>([&](int i) { x[i] = rotate<kIsTransposed>(x[i], cos[i], sin[i]); });
  pairing.put(p.y, row, x);
}

// The readers of a table's row come in runs of evenly spaced rows, so few need a division.
struct Run {
  int64_t rows = 1, spacing = 1;

  explicit Run(const RotaryRows& p) {
    for (int axis = RotaryRows::kAxes - 1; axis >= 0; --axis) {
      const bool is_shared = p.table_steps[axis] == 0;
      if (!is_shared && rows != 1) break;
      (is_shared ? rows : spacing) *= p.sizes[axis];
    }
  }
};

// A thread adds up all that its pairs of the tables get, and so in a fixed order.
template <class T, int N>
__global__ void rotary_table_grad_kernel(const RotaryTableGrad p, const Run run) {
  const int64_t first = own_pack<N>(), table = first / p.pairs;
  if (table >= p.table_rows) return;
  const Pairing<N> pairing(p, first % p.pairs);
  Pairs<N> dcos{}, dsin{};
  for (int64_t n = 0; n < p.rows / p.table_rows; n += run.rows) {
    const int64_t first_row = p.reader(table, n);
#pragma unroll 4
    for (int64_t step = 0; step < run.rows; ++step) {
      const int64_t row = first_row + step * run.spacing;
      const Pairs<N> x = pairing.paired(pairing.template fetch<T>(p.x, row));
      const Pairs<N> dy = pairing.paired(pairing.template fetch<T>(p.dy, row));
      unrolled<N>([&](int i) { add_table_gradients(x[i], dy[i], dcos[i], dsin[i]); });
    }
  }
  pairing.put(p.dcos, table, dcos);
  pairing.put(p.dsin, table, dsin);
}

template <bool kIsTransposed>
void rotate_all(const Rotation<kIsTransposed>& p, void* stream) {
  with_packing(p.x.dtype, p.pairs, are_aligned(p.x, p.cos, p.sin, p.y), [&](auto packing) {
    using P = decltype(packing);
    launch(rotary_kernel<typename P::Element, P::kWidth, kIsTransposed>,
           over_packs(p.rows * p.pairs / P::kWidth), stream, p);
  });
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const Rotary& p, void* stream) { cuda::rotate_all(p, stream); }
void msf::backend::run(const RotaryGrad& p, void* stream) { cuda::rotate_all(p, stream); }

void msf::backend::run(const RotaryTableGrad& p, void* stream) {
  using namespace cuda;
  with_packing(p.x.dtype, p.pairs, are_aligned(p.x, p.dy, p.dcos, p.dsin), [&](auto packing) {
    using P = decltype(packing);
    constexpr int N = std::min(P::kWidth, 4);  // Tables are small, and must still fill the card.
    launch(rotary_table_grad_kernel<typename P::Element, N>, over_packs(p.table_rows * p.pairs / N),
           stream, p, Run(p));
  });
}

MSF_ENTRY_POINT(Rotary)
MSF_ENTRY_POINT(RotaryGrad)
MSF_ENTRY_POINT(RotaryTableGrad)
