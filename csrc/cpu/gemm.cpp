// A task owns a tile of the result. For each stretch of the depth it packs its part of b, which
// stays in the second cache, and takes slivers of a past that. So tasks share nothing and never
// wait, and nothing packed outlives the call.
#include "cpu/gemm.h"

#include "cpu/pool.h"
#include "cpu/transpose.h"

namespace msf::cpu {
namespace {

// Processors with wider vectors have larger caches, and repay a packed line later.
constexpr int64_t kUnit = std::max(kLanes, 8);
constexpr int64_t kPackedWords = 6144 * kUnit;  // Of b: under half of the second cache.
constexpr int64_t kTallestTile = 1200;
constexpr int64_t kTaskWork = 1 << 19;  // Multiply-adds that are worth waking a thread.

int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// The size of the fewest pieces of at most `most` that are nearly equal, and multiples of `step`.
int64_t even_piece(int64_t total, int64_t most, int64_t step) {
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

int64_t threads_for(const Operand& a, const Operand& b) {
  const double work = 1.0 * (a.count + kHeight) * (b.count + kLanes) * (a.depth + kLanes);
  return std::clamp<double>(work / kTaskWork, 1, thread_count());
}

// All that decides the order of the additions, and so may not depend on the count of threads.
struct Blocking {
  bool streams_a;  // Whether b is so narrow that reading a takes about as long as multiplying.
  bool reads_a_in_place;
  int64_t widest_tile;
  int64_t block_rows;  // Of a, packed and finished together.
  int64_t longest_stretch;

  Blocking(Factors factors, const Operand& a, const Operand& b) {
    streams_a = b.count <= 8 * kUnit;
    const bool collides = lines_collide(a.line) && !streams_a;
    reads_a_in_place = a.has_dense_lines() && a.is_in_words(factors) && !collides;
    widest_tile = (reads_a_in_place ? 16 : 32) * kUnit;
    block_rows = (a.has_dense_lines() ? 8 : 16) * kHeight;
    const int64_t width = std::min(round_up(b.count, kPanelWidth), widest_tile);
    longest_stretch = kPackedWords / width * values_per_word(factors);
  }
};

struct Tile {
  int64_t height, width;
};

// Large tiles pack less, and small ones leave fewer threads idle at the end.
Tile best_tile(int64_t rows, int64_t cols, int64_t widest, int64_t threads, int64_t slices) {
  constexpr int64_t kPackingLine =
      24;  // Packing a line costs as much as its products with so many.
  const double straggler = threads > 1 ? 0.1 : 0;  // In rounds: threads are not equally fast.
  const int64_t fewest = ceil_div(rows, kTallestTile);
  Tile best{};
  double least = 0;
  for (; widest >= kPanelWidth; widest -= kPanelWidth) {
    const int64_t width = even_piece(cols, widest, kPanelWidth);
    for (int64_t down = fewest; down < fewest + 4 * threads; down += 1 + down / 16) {
      const int64_t height = round_up(ceil_div(rows, down), kHeight);
      const int64_t tasks = ceil_div(rows, height) * ceil_div(cols, width) * slices;
      const double rounds = ceil_div(tasks, threads) + straggler;
      const double time = rounds * (height + kPackingLine) * (width + kPackingLine);
      if (!best.height || time < least) best = {height, width}, least = time;
    }
  }
  return best;
}

void multiply_tile(Factors factors, const Operand& a, const Operand& b, Range rows, Range cols,
                   Range depth, const Epilogue& finish) {
  static thread_local Buffer a_buffer, b_buffer, sums_buffer;
  const Blocking blocking(factors, a, b);
  const int64_t stretch = even_piece(depth.count, blocking.longest_stretch, 2 * kLanes);
  const int64_t pitch = pad_to_lanes(cols.count);
  const bool is_one_pass = stretch >= depth.count;
  float* all_sums = sums_buffer.reserve((is_one_pass ? blocking.block_rows : rows.count) * pitch);

  for_each_piece(depth, stretch, [&](Range values) {
    const Panels panels = pack_panels(factors, b.part(cols, values), b_buffer);
    const Into into = values.first == depth.first ? Into::kOverwrite : Into::kAdd;
    for_each_piece(rows, blocking.block_rows, [&](Range block) {
      float* sums = all_sums + (is_one_pass ? 0 : block.first - rows.first) * pitch;
      const Operand part = a.part(block, values);
      const Scalars in_place{part.span.as<float>(), part.line, 1, kHeight * part.line,
                             blocking.streams_a};
      matmul(factors, {into, sums, pitch},
             blocking.reads_a_in_place ? in_place : pack_slivers(factors, part, a_buffer), panels,
             block.count, pitch / kLanes, words_for(factors, values.count));
      if (values.end() == depth.end()) finish(block, cols, {sums, pitch});
    });
  });
}

// Calls body(rows, cols, slice) for each tile of each slice of the depth.
template <class Body>
void in_tiles(Factors factors, const Operand& a, const Operand& b, int64_t slices,
              const Body& body) {
  const int64_t threads = threads_for(a, b);
  const Tile tile =
      best_tile(a.count, b.count, Blocking(factors, a, b).widest_tile, threads, slices);
  const int64_t across = ceil_div(b.count, tile.width);
  const int64_t tiles = ceil_div(a.count, tile.height) * across;
  parallel_for(tiles * slices, threads, [&](int64_t task) {
    body(piece(task % tiles / across, tile.height, a.count),
         piece(task % across, tile.width, b.count), task / tiles);
  });
}

// A small result of a long sum, as a weight's gradient over many rows is, has too few tiles.
void multiply_in_slices(Factors factors, const Operand& a, const Operand& b, int64_t slice_depth,
                        const Epilogue& finish) {
  const int64_t slices = ceil_div(a.depth, slice_depth), pitch = pad_to_lanes(b.count);
  const int64_t floats = a.count * pitch;
  static thread_local Buffer buffer;
  float* partials = buffer.reserve(slices * floats);
  in_tiles(factors, a, b, slices, [&](Range tile_rows, Range tile_cols, int64_t slice) {
    const auto keep = [&](Range rows, Range cols, Rows<const float> sums) {
      for (int64_t i = 0; i < rows.count; ++i) {
        std::copy_n(sums.data + i * sums.pitch, pad_to_lanes(cols.count),
                    partials + slice * floats + (rows.first + i) * pitch + cols.first);
      }
    };
    multiply_tile(factors, a, b, tile_rows, tile_cols, piece(slice, slice_depth, a.depth), keep);
  });
  parallel_for(ceil_div<int64_t>(a.count, kHeight), [&](int64_t task) {
    const Range rows = piece(task, kHeight, a.count);
    float* totals = partials + rows.first * pitch;
    for (int64_t slice = 1; slice < slices; ++slice) {
      for (int64_t i = 0; i < rows.count * pitch; ++i) totals[i] += totals[slice * floats + i];
    }
    finish(rows, {0, b.count}, {totals, pitch});
  });
}

void multiply_packed(Factors factors, const Operand& a, const Operand& b, const Epilogue& finish) {
  constexpr int64_t kPartialSums = 1 << 19, kShortestSlice = 1024, kMostSlices = 64;
  const int64_t room = kPartialSums / (a.count * pad_to_lanes(b.count));
  const int64_t slices = std::min({room, a.depth / kShortestSlice, kMostSlices});
  if (slices >= 8) return multiply_in_slices(factors, a, b, ceil_div(a.depth, slices), finish);
  in_tiles(factors, a, b, 1, [&](Range rows, Range cols, int64_t) {
    multiply_tile(factors, a, b, rows, cols, {0, a.depth}, finish);
  });
}

// A few lines against many, which are read once and as they lie.
void multiply_few(bool rounds, const Operand& few, const Operand& many, const Epilogue& finish) {
  constexpr int64_t kMostColumns = 256;
  const int64_t threads = threads_for(few, many);
  const int64_t width =
      std::min(round_up(ceil_div(many.count, 4 * threads), kDotRows), kMostColumns);
  const int64_t stretch = round_up(kPackedWords / few.count, kLanes);
  parallel_for(ceil_div(many.count, width), threads, [&](int64_t task) {
    static thread_local Buffer few_buffer, many_buffer, sums_buffer;
    const Range cols = piece(task, width, many.count);
    const int64_t pitch = pad_to_lanes(cols.count);
    float* sums = sums_buffer.zeros(few.count * pitch);
    const auto multiply = [&](Range values) {
      const auto lines = [&](Factors factors, const Operand& part, Buffer& buffer) {
        const bool fits = part.is_in_words(factors) && values.count % kLanes == 0;
        return fits ? Rows<const float>{part.span.as<float>(), part.line}
                    : pack_lines(factors, part, buffer);
      };
      const Rows<const float> shared = lines(rounds ? Factors::kRounded : Factors::kFloat32,
                                             few.part({0, few.count}, values), few_buffer);
      for_each_piece(cols, kDotRows, [&](Range own) {
        dots(rounds, {sums + own.first - cols.first, pitch}, shared,
             lines(Factors::kFloat32, many.part(own, values), many_buffer), few.count, own.count,
             ceil_div<int64_t>(values.count, kLanes));
      });
    };
    // The ragged end goes apart, so that the rest needs no copy.
    const int64_t whole = few.depth / kLanes * kLanes;
    for_each_piece({0, whole}, stretch, multiply);
    for_each_piece({whole, few.depth - whole}, stretch, multiply);
    finish({0, few.count}, cols, {sums, pitch});
  });
}

// For a product whose operands have changed places.
Epilogue transposing(const Epilogue& finish) {
  return [&finish](Range rows, Range cols, Rows<const float> sums) {
    static thread_local Buffer buffer;
    const int64_t pitch = pad_to_lanes(rows.count);
    float* to = buffer.reserve(pad_to_lanes(cols.count) * pitch);
    for (int64_t i = 0; i < rows.count; i += kLanes) {
      for (int64_t j = 0; j < cols.count; j += kLanes) {
        Vec v[kLanes];
        for (int r = 0; r < kLanes; ++r) {
          v[r] = i + r < rows.count ? load(sums.data + (i + r) * sums.pitch + j) : Vec{};
        }
        transpose(v);
        for (int r = 0; r < kLanes; ++r) store(to + (j + r) * pitch + i, v[r]);
      }
    }
    finish(cols, rows, {to, pitch});
  };
}

void finish_zeros(int64_t rows, int64_t cols, const Epilogue& finish) {
  Buffer zeros;
  serially([&] { finish({0, rows}, {0, cols}, {zeros.zeros(pad_to_lanes(cols)), 0}); });
}

}  // namespace

void gemm(Factors factors, const Operand& a, const Operand& b, const Epilogue& finish) {
  if (a.count == 0 || b.count == 0) return;
  if (a.depth == 0) return finish_zeros(a.count, b.count, finish);
  // Lines that would leave most of a vector empty. A short dot product does not repay its final
  // sum across the lanes.
  const int64_t fewer = std::min(a.count, b.count);
  if (a.has_dense_lines() && b.has_dense_lines() && fewer <= kUnit / 2 && a.depth >= 16 * fewer) {
    const bool rounds = factors != Factors::kFloat32;
    return a.count == fewer ? multiply_few(rounds, a, b, finish)
                            : multiply_few(rounds, b, a, transposing(finish));
  }
  // Packing transposes b. With few rows it is cheaper to read b as it lies, and transpose a and
  // the result.
  if (b.has_dense_lines() && a.count <= 16 * kUnit && a.count < std::min(b.count, a.depth)) {
    return multiply_packed(factors, b, a, transposing(finish));
  }
  multiply_packed(factors, a, b, finish);
}

}  // namespace msf::cpu
