#include "cpu/cross_entropy.h"

#include "core/entry_point.h"
#include "cpu/output.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

template <class Body>
void for_each_row(const Logits& p, const Body& body) {
  RowBlocks::for_mapping(p.rows, p.classes).in_parallel([&](int64_t, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) body(row, p.targets[row]);
  });
}

template <class T>
void backward(const CrossEntropyGrad& p, const T* x) {
  const Output<T> whole(p.dx.as<T>(), 1, p.rows * p.classes);
  for_each_row(p, [&](int64_t row, const RowTarget& target) {
    const int64_t start = row * p.classes;
    if (target.is_ignored) return clear(p.dx + start, p.classes);
    const auto put = [out = whole + start](int64_t i, Vec v, auto count) { out.put(i, v, count); };
    const auto part = [&](int64_t first, int64_t n) {
      differentiate(x + start, first, n, target, p.upstream.summaries[row],
                    row_gradient(p.upstream, row), put);
    };
    // A vocabulary's size is often odd, and only aligned vectors can go past the caches.
    const int64_t head = std::min(pad_to_lanes(start) - start, p.classes);
    part(0, head);
    part(head, p.classes - head);
  });
}

}  // namespace

void require_labels_in_range(const Targets& targets, int64_t rows) {
  if (is_float(targets.values.dtype)) return;
  for (int64_t row = 0; row < rows; ++row) {
    const RowTarget target = targets[row];
    require(target.is_ignored || target.label >= 0, "target",
            "holds a label that is neither a class nor ignore_index");
  }
}

void finish_losses(const Losses& losses, const Targets& targets, int64_t rows) {
  RowSummary* summaries = losses.summaries;
  if (!losses.is_mean) {
    for (int64_t row = 0; row < rows; ++row) {
      store(losses.values, row, splat(summaries[row].loss), 1);
    }
    return;
  }
  double total = 0, divisor = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const RowTarget target = targets[row];
    if (!target.is_ignored) total += summaries[row].loss, divisor += label_weight(target);
  }
  if (*losses.is_mean) {
    total /= divisor;
    for (int64_t row = 0; row < rows; ++row) {
      if (summaries[row].share) summaries[row].share = 1 / divisor;
    }
  }
  store(losses.values, 0, splat(total), 1);
}

}  // namespace msf::cpu

void msf::backend::run(const CrossEntropy& p, void*) {
  using namespace cpu;
  require_labels_in_range(p.targets, p.rows);
  with_floats(p.x, [&](const auto* x) {
    for_each_row(p, [&](int64_t row, const RowTarget& target) {
      p.losses.summaries[row] =
          target.is_ignored ? RowSummary{} : summarize(x + row * p.classes, p.classes, target);
    });
  });
  serially([&] { finish_losses(p.losses, p.targets, p.rows); });
}

void msf::backend::run(const CrossEntropyGrad& p, void*) {
  cpu::require_labels_in_range(p.targets, p.rows);
  cpu::with_floats(p.x, [&](const auto* x) { cpu::backward(p, x); });
}

MSF_ENTRY_POINT(CrossEntropy)
MSF_ENTRY_POINT(ReducedCrossEntropy)
MSF_ENTRY_POINT(CrossEntropyGrad)
