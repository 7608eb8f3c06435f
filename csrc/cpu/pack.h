// Copies a part of a matrix into the words that a micro-kernel reads.
#pragma once

#include "cpu/matmul.h"
#include "cpu/range.h"

namespace msf::cpu {

// One side of a product: `count` lines of `depth` values, along which the product sums.
struct Operand {
  Span span;
  int64_t count, depth;
  int64_t line, step;  // The strides between lines and between values. One of them is 1.

  static Operand rows(Span span, int64_t rows, int64_t cols) { return {span, rows, cols, cols, 1}; }
  static Operand columns(Span span, int64_t rows, int64_t cols) {
    return {span, cols, rows, 1, cols};
  }

  bool has_dense_lines() const { return step == 1; }
  bool is_in_words(Factors factors) const {
    return factors == Factors::kFloat32 && span.dtype == DType::F32;
  }
  Operand part(Range lines, Range values) const {
    return {span + (lines.first * line + values.first * step), lines.count, values.count, line,
            step};
  }
};

// Lines this many floats apart compete for the same few sets of the first cache.
inline bool lines_collide(int64_t pitch) { return pitch % 512 == 0; }

// [line][word], with zeros up to whole vectors. It needs dense lines.
Rows<const float> pack_lines(Factors factors, const Operand& from, Buffer& buffer);

// [panel][word][line], with zeros in the last vector's lanes past the last line.
Panels pack_panels(Factors factors, const Operand& from, Buffer& buffer);

// Lines for broadcasting, in slivers.
Scalars pack_slivers(Factors factors, const Operand& from, Buffer& buffer);

}  // namespace msf::cpu
