// A softmax needs whole rows, so a forward pass cuts the logits by rows. A backward pass knows each
// row's sums and cuts them by classes, so that it writes each part of dweight once, in any dtype.
#include "core/linear_cross_entropy.h"

#include "core/entry_point.h"
#include "cpu/cross_entropy.h"
#include "cpu/epilogues.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

// 134 MB. Each chunk of rows reads the whole weight, which takes some 256 rows to repay.
constexpr int64_t kChunkFloats = 1 << 25;

// An odd count of cache lines, so that the rows of a chunk do not compete for the same sets.
int64_t pitch_for(int64_t classes) {
  return (ceil_div<int64_t>(classes, kCacheLine) | 1) * kCacheLine;
}

// Room for one row or one cache line of each row, if those are more. It grows with `rows`.
int64_t chunk_floats(int64_t rows, int64_t classes) {
  const int64_t pitch = pitch_for(classes);
  const int64_t most = std::max({kChunkFloats, pitch, rows * kCacheLine});
  return rows > most / pitch ? most : rows * pitch;
}

Span as_span(float* data) { return {data, DType::F32}; }

// A rectangle of the logits. Its rows are numbered among those that are not ignored.
struct Chunk {
  Range rows, classes;
  float* data;

  int64_t pitch() const { return pitch_for(classes.count); }
  float* row(int64_t i) const { return data + (i - rows.first) * pitch(); }
  Operand by_rows() const { return {as_span(data), rows.count, classes.count, pitch(), 1}; }
  Operand by_classes() const { return {as_span(data), classes.count, rows.count, 1, pitch()}; }
};

// Gathers the rows that are not ignored, so that the others cost no product.
class Chunks {
 public:
  Chunks(const Classifier& p, const Tensor& scratch) : p_(p) {
    require_labels_in_range(p.targets, p.rows);
    for (int64_t row = 0; row < p.rows; ++row) {
      if (!p.targets[row].is_ignored) kept_.push_back(row);
    }
    room_ = chunk_floats(count(), p.classes);
    logits_ = scratch.workspace(room_);
    x_ = x_buffer_.reserve(count() * p.inputs);
    for_each_row({0, count()}, p.inputs, [&](int64_t i, int64_t row) {
      convert(as_span(x_ + i * p.inputs), p.x + row * p.inputs, p.inputs);
    });
  }

  int64_t count() const { return kept_.size(); }

  // Calls body(chunk) for each in turn, once it holds its logits.
  template <class Body>
  void by_rows(const Body& body) const {
    if (kept_.empty()) return;
    const int64_t chunks = ceil_div(count(), room_ / pitch_for(p_.classes));
    for_each_piece({0, count()}, ceil_div(count(), chunks),
                   [&](Range rows) { body(project(rows, {0, p_.classes})); });
  }

  template <class Body>
  void by_classes(const Body& body) const {
    if (kept_.empty()) return;
    const int64_t odd_lines = (room_ / count() / kCacheLine - 1) | 1;
    for_each_piece({0, p_.classes}, odd_lines * kCacheLine,
                   [&](Range classes) { body(project({0, count()}, classes)); });
  }

  // Calls body(number among the kept rows, number among all) on any threads.
  template <class Body>
  void for_each_row(Range rows, int64_t width, const Body& body) const {
    RowBlocks::for_mapping(rows.count, width).in_parallel([&](int64_t, int64_t first, int64_t end) {
      for (int64_t i = rows.first + first; i < rows.first + end; ++i) body(i, kept_[i]);
    });
  }

  Span x(Range rows) const { return as_span(x_ + rows.first * p_.inputs); }
  Span weight(Range classes) const { return p_.weight + classes.first * p_.inputs; }

  static void convert(Span to, Span from, int64_t n) {
    for_each_vector(n, [&](int64_t i, auto count) { store(to, i, load(from, i, count), count); });
  }

 private:
  Chunk project(Range rows, Range classes) const {
    const Chunk chunk{rows, classes, logits_};
    gemm(Factors::kFloat32, Operand::rows(x(rows), rows.count, p_.inputs),
         Operand::rows(weight(classes), classes.count, p_.inputs),
         storing(as_span(logits_), chunk.pitch(), p_.bias ? p_.bias + classes.first : Span{}));
    return chunk;
  }

  const Classifier& p_;
  std::vector<int64_t> kept_;
  Buffer x_buffer_;
  float *x_, *logits_;
  int64_t room_;
};

// Turns one row of a chunk into its gradient.
void differentiate_in_place(const Chunk& chunk, int64_t i, RowTarget target,
                            const RowSummary& summary, float dloss) {
  float* z = chunk.row(i);
  target.label -= chunk.classes.first;
  differentiate(z, 0, chunk.classes.count, target, summary, dloss,
                [z](int64_t j, Vec v, auto count) { store(z + j, v, count); });
}

void clear_in_parallel(Span values, int64_t n) {
  in_flat_runs(n, [&](int64_t first, int64_t count) { clear(values + first, count); });
}

// The dense layer's backward pass, from chunks that hold the gradients of their logits.
class GradientSums {
 public:
  GradientSums(const Classifier& p, const Chunks& chunks, const ClassifierGradients& out)
      : p_(p), chunks_(chunks), out_(out), dx_(dx_buffer_.zeros(chunks.count() * p.inputs)) {
    clear_in_parallel(as_span(out.dbias), p.classes);
  }

  void add(const Chunk& dz) const {
    const int64_t inputs = p_.inputs;
    gemm(Factors::kFloat32, dz.by_rows(),
         Operand::columns(chunks_.weight(dz.classes), dz.classes.count, inputs),
         adding(dx_ + dz.rows.first * inputs, inputs));
    if (p_.bias) add_to_dbias(dz);
    if (!out_.dweight) return;
    const Span part = out_.dweight + dz.classes.first * inputs;
    gemm(Factors::kFloat32, dz.by_classes(),
         Operand::columns(chunks_.x(dz.rows), dz.rows.count, inputs),
         dz.rows.first == 0 ? storing(part, inputs) : adding(part.as<float>(), inputs));
  }

  void finish() const {
    const int64_t inputs = p_.inputs, kept = chunks_.count();
    if (kept == 0 && out_.dweight) clear_in_parallel(out_.dweight, p_.classes * inputs);
    if (kept < p_.rows) clear_in_parallel(out_.dx, p_.rows * inputs);
    chunks_.for_each_row({0, kept}, inputs, [&](int64_t i, int64_t row) {
      Chunks::convert(out_.dx + row * inputs, as_span(dx_ + i * inputs), inputs);
    });
  }

 private:
  void add_to_dbias(const Chunk& dz) const {
    constexpr int64_t kStrip = 512;
    parallel_for(ceil_div(dz.classes.count, kStrip), [&](int64_t task) {
      const Range strip = piece(task, kStrip, dz.classes.count);
      double sums[kStrip] = {};  // A label's term dwarfs those of all other rows.
      for (int64_t i = dz.rows.first; i < dz.rows.end(); ++i) {
        const float* row = dz.row(i) + strip.first;
        for (int64_t j = 0; j < strip.count; ++j) sums[j] += row[j];
      }
      float* dbias = out_.dbias + dz.classes.first + strip.first;
      for (int64_t j = 0; j < strip.count; ++j) dbias[j] += sums[j];
    });
  }

  const Classifier& p_;
  const Chunks& chunks_;
  const ClassifierGradients& out_;
  Buffer dx_buffer_;
  float* dx_;
};

// With `sums`, each row becomes its gradient while it is still in the cache.
void forward(const Classifier& p, const Chunks& chunks, const Losses& losses,
             const GradientSums* sums) {
  std::fill_n(losses.summaries, p.rows, RowSummary{});
  const float share = sums && *losses.is_mean ? 1.0 / chunks.count() : 1;
  chunks.by_rows([&](const Chunk& chunk) {
    chunks.for_each_row(chunk.rows, p.classes, [&](int64_t i, int64_t row) {
      const RowTarget target = p.targets[row];
      losses.summaries[row] = summarize(chunk.row(i), p.classes, target);
      if (sums) differentiate_in_place(chunk, i, target, losses.summaries[row], share);
    });
    if (sums) sums->add(chunk);
  });
  serially([&] { finish_losses(losses, p.targets, p.rows); });
}

}  // namespace
}  // namespace msf::cpu

namespace msf::backend {

int64_t logits_workspace(int64_t rows, int64_t classes) { return cpu::chunk_floats(rows, classes); }

void run(const LinearCrossEntropy& p, void*) {
  cpu::forward(p, cpu::Chunks(p, p.scratch), p.losses, nullptr);
}

void run(const LinearCrossEntropyAndGrad& p, void*) {
  const cpu::Chunks chunks(p, p.scratch);
  const cpu::GradientSums sums(p, chunks, p.gradients);
  cpu::forward(p, chunks, p.losses, &sums);
  sums.finish();
}

void run(const LinearCrossEntropyGrad& p, void*) {
  const cpu::Chunks chunks(p, p.scratch);
  const cpu::GradientSums sums(p, chunks, p.gradients);
  chunks.by_classes([&](const cpu::Chunk& chunk) {
    chunks.for_each_row(chunk.rows, chunk.classes.count, [&](int64_t i, int64_t row) {
      cpu::differentiate_in_place(chunk, i, p.targets[row], p.upstream.summaries[row],
                                  cpu::row_gradient(p.upstream, row));
    });
    sums.add(chunk);
  });
  sums.finish();
}

}  // namespace msf::backend

MSF_ENTRY_POINT(LinearCrossEntropy)
MSF_ENTRY_POINT(ReducedLinearCrossEntropy)
MSF_ENTRY_POINT(LinearCrossEntropyGrad)
MSF_ENTRY_POINT(FrozenLinearCrossEntropyGrad)
MSF_ENTRY_POINT(LinearCrossEntropyAndGrad)
MSF_ENTRY_POINT(FrozenLinearCrossEntropyAndGrad)
