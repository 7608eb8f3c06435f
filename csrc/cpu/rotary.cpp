#include "core/rotary.h"
#include "core/entry_point.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

// A pairing moves `count` pairs, from pair i on, of the row that starts at element `row`.

struct Halves {
  int64_t pairs;

  template <class Count>
  MSF_INLINE Pair<Vec> get(Span from, int64_t row, int64_t i, Count count) const {
    return {load(from, row + i, count), load(from, row + pairs + i, count)};
  }

  template <class Count>
  MSF_INLINE void put(Span to, int64_t row, int64_t i, Pair<Vec> v, Count count) const {
    store(to, row + i, v.a, count);
    store(to, row + pairs + i, v.b, count);
  }
};

struct Neighbours {
  template <int kFirst>
  struct EveryOther {
    static constexpr int lane(int i) { return kFirst + 2 * i; }
  };
  template <int kFirst>
  struct InTurn {
    static constexpr int lane(int i) { return kFirst + i / 2 + i % 2 * kLanes; }
  };

  // The pairs fill up to two vectors.
  static MSF_INLINE Pair<Full> counts(Full) { return {}; }
  static MSF_INLINE Pair<int> counts(int count) {
    return {std::min(2 * count, int{kLanes}), std::max(2 * count - kLanes, 0)};
  }

  template <class Count>
  MSF_INLINE Pair<Vec> get(Span from, int64_t row, int64_t i, Count count) const {
    const auto n = counts(count);
    const Vec low = load(from, row + 2 * i, n.a), high = load(from, row + 2 * i + n.a, n.b);
    return {shuffle<EveryOther<0>>(low, high), shuffle<EveryOther<1>>(low, high)};
  }

  template <class Count>
  MSF_INLINE void put(Span to, int64_t row, int64_t i, Pair<Vec> v, Count count) const {
    const auto n = counts(count);
    store(to, row + 2 * i, shuffle<InTurn<0>>(v.a, v.b), n.a);
    store(to, row + 2 * i + n.a, shuffle<InTurn<kLanes / 2>>(v.a, v.b), n.b);
  }
};

template <class Body>
void with_pairing(const RotaryRows& p, Body body) {
  require(*p.mode == 0 || *p.mode == 1, "mode", "must be 0 or 1");
  if (p.pairs == 0 || p.table_rows == 0) return;
  *p.mode ? body(Neighbours{}) : body(Halves{p.pairs});
}

// The problem is taken by value, so that no store can change it and it stays in registers.
template <bool kIsTransposed, class Pairing>
void rotate_rows(const Rotation<kIsTransposed> p, Pairing pairing, int64_t row, int64_t end) {
  const int64_t cols = 2 * p.pairs;
  while (row < end) {  // Along the innermost axis the tables' row follows without a division.
    const int64_t stop = std::min(end, (row / p.sizes[2] + 1) * p.sizes[2]);
    for (int64_t table = p.table_row(row); row < stop; ++row, table += p.table_steps[2]) {
      for_each_vector(p.pairs, [&](int64_t i, auto count) {
        const Pair<Vec> y = rotate<kIsTransposed>(pairing.get(p.x, row * cols, i, count),
                                                  pairing.get(p.cos, table * cols, i, count),
                                                  pairing.get(p.sin, table * cols, i, count));
        pairing.put(p.y, row * cols, i, y, count);
      });
    }
  }
}

template <class Problem>
void rotate_all(const Problem& p) {
  with_pairing(p, [&](auto pairing) {
    RowBlocks::for_mapping(p.rows, 2 * p.pairs)
        .in_parallel(
            [&](int64_t, int64_t first, int64_t end) { rotate_rows(p, pairing, first, end); });
  });
}

// One task adds up all that a row of the tables gets, and so in a fixed order.
template <class Pairing>
void table_gradients(const RotaryTableGrad& p, Pairing pairing) {
  const int64_t cols = 2 * p.pairs, readers = p.rows / p.table_rows;
  RowBlocks::for_mapping(p.table_rows, readers * cols)
      .in_parallel([&](int64_t, int64_t first, int64_t end) {
        for (int64_t table = first; table < end; ++table) {
          for_each_vector(p.pairs, [&](int64_t i, auto count) {
            Pair<Vec> dcos{}, dsin{};
            for (int64_t n = 0; n < readers; ++n) {
              const int64_t row = p.reader(table, n) * cols;
              add_table_gradients(pairing.get(p.x, row, i, count), pairing.get(p.dy, row, i, count),
                                  dcos, dsin);
            }
            pairing.put(p.dcos, table * cols, i, dcos, count);
            pairing.put(p.dsin, table * cols, i, dsin, count);
          });
        }
      });
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const Rotary& p, void*) { cpu::rotate_all(p); }
void msf::backend::run(const RotaryGrad& p, void*) { cpu::rotate_all(p); }

void msf::backend::run(const RotaryTableGrad& p, void*) {
  cpu::with_pairing(p, [&](auto pairing) { cpu::table_gradients(p, pairing); });
}

MSF_ENTRY_POINT(Rotary)
MSF_ENTRY_POINT(RotaryGrad)
MSF_ENTRY_POINT(RotaryTableGrad)
