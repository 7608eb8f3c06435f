#include "cpu/pack.h"

#include "cpu/transpose.h"

namespace msf::cpu {
namespace {

// Reads an Operand as vectors of words. What lies past its edges is 0.
template <Factors Format, class T>
struct Reader {
  static constexpr int kValues = values_per_word(Format);
  const T* data;
  int64_t count, depth, line, step;

  static MSF_INLINE Vec load_up_to(const T* from, int64_t left) {
    return left >= kLanes ? load(from) : left > 0 ? load(from, static_cast<int>(left)) : Vec{};
  }

  static MSF_INLINE Vec as_words(Vec v) { return Format == Factors::kRounded ? rounded(v) : v; }

  // kLanes words of one line.
  MSF_INLINE Vec along(int64_t i, int64_t word) const {
    const int64_t k = word * kValues;
    const T* from = data + i * line + k;
    const Vec first = load_up_to(from, depth - k);
    if constexpr (Format != Factors::kPairs) return as_words(first);
    return bit_cast<Vec>(to_bfloat16(first, load_up_to(from + kLanes, depth - k - kLanes)));
  }

  // One word of kLanes lines.
  MSF_INLINE Vec across(int64_t i, int64_t word) const {
    const int64_t k = word * kValues;
    const T* from = data + i + k * step;
    const Vec first = load_up_to(from, count - i);
    if constexpr (Format != Factors::kPairs) return as_words(first);
    return paired(first, k + 1 < depth ? load_up_to(from + step, count - i) : Vec{});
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

MSF_INLINE float* place_in(float* panels, int64_t step, int64_t i, int64_t word) {
  return panels + i / kPanelWidth * step + word * kPanelWidth + i % kPanelWidth;
}

template <class Read>
void transpose_into_panels(const Read from, int64_t words, float* panels, int64_t step) {
  for (int64_t i = 0; i < from.count; i += kLanes) {
    const int lines = std::min<int64_t>(kLanes, from.count - i);
    float* to = place_in(panels, step, i, 0);
    for (int64_t word = 0; word < words; word += kLanes) {
      Vec v[kLanes];
      if (lines == kLanes && (word + kLanes) * from.kValues <= from.depth) {
        Read whole = from;
        whole.depth = (word + kLanes) * from.kValues;  // Lets the compiler drop the edges.
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) {
          const int64_t below = (i + kLanes + r) * from.line + word * from.kValues;
          prefetch(from.data, below * sizeof *from.data);
          v[r] = whole.along(i + r, word);
        }
        transpose(v);
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) store(to + (word + r) * kPanelWidth, v[r]);
      } else {
        Vec edge[kLanes] = {};
#pragma GCC unroll 1
        for (int r = 0; r < lines; ++r) edge[r] = from.along(i + r, word);
        transpose(edge);
        for (int r = 0; r < kLanes; ++r) store(to + (word + r) * kPanelWidth, edge[r]);
      }
    }
  }
}

template <class Read>
void copy_into_panels(const Read from, int64_t words, float* panels, int64_t step) {
  for (int64_t word = 0; word < words; ++word) {
    from.prefetch_across(word);
    for (int64_t i = 0; i < from.count; i += kLanes) {
      store(place_in(panels, step, i, word), from.across(i, word));
    }
  }
}

// A vector spills past its sliver's kHeight lines, into the place of the next word.
template <class Read>
void copy_into_slivers(const Read from, int64_t words, float* slivers, int64_t step) {
  for (int64_t word = 0; word < words; ++word) {
    from.prefetch_across(word);
    float* to = slivers + word * kHeight;
    for (int64_t i = 0; i < from.count; i += kHeight, to += step) {
      for (int r = 0; r < kHeight; r += kLanes) store(to + r, from.across(i + r, word));
    }
  }
}

}  // namespace

Rows<const float> pack_lines(Factors factors, const Operand& from, Buffer& buffer) {
  const int64_t words = pad_to_lanes(words_for(factors, from.depth));
  const int64_t pitch = words + (lines_collide(words) ? kCacheLine : 0);
  float* to = buffer.reserve(from.count * pitch);
  with_reader(factors, from, [=](const auto read) {
    for (int64_t i = 0; i < read.count; ++i) {
      for (int64_t word = 0; word < words; word += kLanes) {
        prefetch(read.data, ((i + 4) * read.line + word * read.kValues) * sizeof *read.data);
        store(to + i * pitch + word, read.along(i, word));
      }
    }
  });
  return {to, pitch};
}

Panels pack_panels(Factors factors, const Operand& from, Buffer& buffer) {
  const int64_t words = words_for(factors, from.depth);
  // One more row keeps the panels from sharing the same sets of the cache.
  const int64_t step = (pad_to_lanes(words) + 1) * kPanelWidth;
  float* to = buffer.reserve(ceil_div<int64_t>(from.count, kPanelWidth) * step);
  with_reader(factors, from, [&](const auto read) {
    if (from.has_dense_lines()) return transpose_into_panels(read, words, to, step);
    copy_into_panels(read, words, to, step);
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
  with_reader(factors, from, [&](const auto read) { copy_into_slivers(read, words, to, step); });
  return {to, 1, kHeight, step};
}

}  // namespace msf::cpu
