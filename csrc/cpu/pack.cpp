#include "cpu/pack.h"

#include "cpu/transpose.h"

namespace msf::cpu {
namespace {

// Says that a read stays inside the matrix. A loop that may meet an edge is several times slower.
struct Inside {};
struct AtEdge {};

template <class T>
MSF_INLINE Vec load_within(Inside, const T* from, int64_t) {
  return load(from);
}
template <class T>
MSF_INLINE Vec load_within(AtEdge, const T* from, int64_t left) {
  return left > 0 ? load(from, static_cast<int>(std::min<int64_t>(left, kLanes))) : Vec{};
}

// Reads an Operand as vectors of words. What lies past its edges is 0.
template <Factors Format, class T>
struct Reader {
  static constexpr int kValues = values_per_word(Format);
  const T* data;
  int64_t count, depth, line, step;

  static MSF_INLINE Vec as_words(Vec v) { return Format == Factors::kRounded ? rounded(v) : v; }

  int64_t words() const { return words_for(Format, depth); }
  int64_t words_in_whole_vectors() const { return depth / (kValues * kLanes) * kLanes; }

  // kLanes words of one line.
  template <class Where>
  MSF_INLINE Vec along(Where where, int64_t i, int64_t word) const {
    const int64_t k = word * kValues;
    const T* from = data + i * line + k;
    const Vec first = load_within(where, from, depth - k);
    if constexpr (Format != Factors::kPairs) return as_words(first);
    return bit_cast<Vec>(to_bfloat16(first, load_within(where, from + kLanes, depth - k - kLanes)));
  }

  // One word of kLanes lines.
  template <class Where>
  MSF_INLINE Vec across(Where where, int64_t i, int64_t word) const {
    const int64_t k = word * kValues;
    const T* from = data + i + k * step;
    const Vec first = load_within(where, from, count - i);
    if constexpr (Format != Factors::kPairs) return as_words(first);
    return paired(first, k + 1 < depth ? load_within(where, from + step, count - i) : Vec{});
  }

  MSF_INLINE void prefetch_along(int64_t i, int64_t word) const {
    for (int part = 0; part < kValues; ++part) {
      prefetch(data, (i * line + word * kValues + part * kLanes) * sizeof(T));
    }
  }

  // The hardware does not foresee a stride of several pages.
  MSF_INLINE void prefetch_across(int64_t word) const {
    constexpr int kAhead = 8;
    for (int value = 0; value < kValues; ++value) {
      const int64_t start = (word * kValues + value + kAhead) * step;
      for (int64_t i = 0; i < count; i += 64 / sizeof(T)) prefetch(data, (start + i) * sizeof(T));
    }
  }
};

template <class Body>
MSF_INLINE void with_reader(Factors factors, const Operand& from, Body body) {
  with_format(factors, [&](auto format) {
    with_floats(from.span, [&](auto* data) {
      using Read = Reader<decltype(format)::value, std::remove_pointer_t<decltype(data)>>;
      body(Read{data, from.count, from.depth, from.line, from.step});
    });
  });
}

MSF_INLINE float* place_in(float* panels, int64_t step, size_t i, int64_t word) {
  return panels + i / kPanelWidth * step + word * kPanelWidth + i % kPanelWidth;
}

template <class Read>
void copy_lines(const Read from, float* to, int64_t pitch) {
  const int64_t whole = from.words_in_whole_vectors();
  for (int64_t i = 0; i < from.count; ++i) {
    for (int64_t word = 0; word < whole; word += kLanes) {
      from.prefetch_along(i + kHeight, word);
      store(to + i * pitch + word, from.along(Inside(), i, word));
    }
  }
  if (whole == from.words()) return;
  for (int64_t i = 0; i < from.count; ++i) {
    store(to + i * pitch + whole, from.along(AtEdge(), i, whole));
  }
}

MSF_INLINE void store_transposed(float* panel_rows, Vec (&v)[kLanes]) {
  transpose(v);
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r) store(panel_rows + r * kPanelWidth, v[r]);
}

template <class Read>
void transpose_into_panels(const Read from, float* panels, int64_t step) {
  for (int64_t i = 0; i < from.count; i += kLanes) {
    const int lines = std::min<int64_t>(kLanes, from.count - i);
    const int64_t whole = lines == kLanes ? from.words_in_whole_vectors() : 0;
    for (int64_t word = 0; word < whole; word += kLanes) {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        from.prefetch_along(i + kLanes + r, word);
        v[r] = from.along(Inside(), i + r, word);
      }
      store_transposed(place_in(panels, step, i, word), v);
    }
    for (int64_t word = whole; word < from.words(); word += kLanes) {
      Vec v[kLanes] = {};
#pragma GCC unroll 1
      for (int r = 0; r < lines; ++r) {
        v[r] = word < from.words_in_whole_vectors() ? from.along(Inside(), i + r, word)
                                                    : from.along(AtEdge(), i + r, word);
      }
      store_transposed(place_in(panels, step, i, word), v);
    }
  }
}

template <class Read>
void copy_into_panels(const Read from, float* panels, int64_t step) {
  const int64_t whole = from.count / kLanes * kLanes;
  for (int64_t word = 0; word < from.words(); ++word) {
    from.prefetch_across(word);
    for (int64_t i = 0; i < whole; i += kLanes) {
      store(place_in(panels, step, i, word), from.across(Inside(), i, word));
    }
  }
  if (whole == from.count) return;
  for (int64_t word = 0; word < from.words(); ++word) {
    store(place_in(panels, step, whole, word), from.across(AtEdge(), whole, word));
  }
}

// A vector spills past its sliver's kHeight lines, into the place of the next word.
template <class Read>
void copy_into_slivers(const Read from, float* slivers, int64_t step) {
  constexpr int kRead = ceil_div(kHeight, kLanes) * kLanes;
  const auto copy = [&](auto where, int64_t sliver, int64_t word) __attribute__((always_inline)) {
    float* to = slivers + sliver * step + word * kHeight;
    for (int r = 0; r < kHeight; r += kLanes) {
      store(to + r, from.across(where, sliver * kHeight + r, word));
    }
  };
  // Before the last word, what a vector reads past the last line is in the matrix too.
  const int64_t all = ceil_div<int64_t>(from.count, kHeight);
  const int64_t safe_words = from.step >= kRead ? from.words() - 1 : 0;
  for (int64_t word = 0; word < safe_words; ++word) {
    from.prefetch_across(word);
    for (int64_t sliver = 0; sliver < all; ++sliver) copy(Inside(), sliver, word);
  }
  for (int64_t word = safe_words; word < from.words(); ++word) {
    for (int64_t sliver = 0; sliver < all; ++sliver) copy(AtEdge(), sliver, word);
  }
}

}  // namespace

Rows<const float> pack_lines(Factors factors, const Operand& from, Buffer& buffer) {
  const int64_t words = pad_to_lanes(words_for(factors, from.depth));
  const int64_t pitch = words + (lines_collide(words) ? kCacheLine : 0);
  float* to = buffer.reserve(from.count * pitch);
  with_reader(factors, from, [&](const auto read) { copy_lines(read, to, pitch); });
  return {to, pitch};
}

Panels pack_panels(Factors factors, const Operand& from, Buffer& buffer) {
  const int64_t words = words_for(factors, from.depth);
  // One more row keeps the panels from sharing the same sets of the cache.
  const int64_t step = (pad_to_lanes(words) + 1) * kPanelWidth;
  float* to = buffer.reserve(ceil_div<int64_t>(from.count, kPanelWidth) * step);
  with_reader(factors, from, [&](const auto read) {
    if (from.has_dense_lines()) return transpose_into_panels(read, to, step);
    copy_into_panels(read, to, step);
  });
  return {to, kPanelWidth, step};
}

Scalars pack_slivers(Factors factors, const Operand& from, Buffer& buffer) {
  if (from.has_dense_lines()) {
    const Rows<const float> lines = pack_lines(factors, from, buffer);
    return {lines.data, lines.pitch, 1};
  }
  const int64_t words = words_for(factors, from.depth);
  const int64_t step = words * kHeight + kLanes;  // With room for the last spill.
  float* to = buffer.reserve(ceil_div<int64_t>(from.count, kHeight) * step);
  with_reader(factors, from, [&](const auto read) { copy_into_slivers(read, to, step); });
  return {to, 1, kHeight, step};
}

}  // namespace msf::cpu
