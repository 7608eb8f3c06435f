// The cross-entropy of each row of logits with its target. cross_entropy_rule.h has the formulas.
#pragma once

#include "core/arguments.h"
#include "core/cross_entropy_rule.h"

namespace msf {

constexpr int64_t kSummaryFloats = sizeof(RowSummary) / sizeof(float);

inline Span labels_of(const Tensor& target, int64_t rows) {
  const DType dtype = target.span.dtype;
  require(dtype == DType::I32 || dtype == DType::I64, target.name, "must be int32 or int64");
  require(target.numel() == rows, target.name, "must hold one class for each row");
  return target.span;
}

inline RowSummary* summaries_of(const Tensor& summary, int64_t rows) {
  return reinterpret_cast<RowSummary*>(summary.float32s(rows * kSummaryFloats));
}

// The results of a forward pass.
struct Losses {
  Span values;
  RowSummary* summaries;
  const int64_t* is_mean;  // Null if each row keeps its loss. Else there is one, the sum or mean.

  Losses(Arguments& args, const Tensor& input, bool is_reduced) {
    is_mean = is_reduced ? args.next("is_mean").integer() : nullptr;
    const Tensor& loss = args.next("loss");
    require(loss.span.dtype == input.span.dtype, loss.name, "has the wrong dtype");
    values = loss.floats(is_reduced ? 1 : input.rows());
    summaries = summaries_of(args.next("summary"), input.rows());
  }

  // A single loss has one axis, because a graph would take a 0-d output for a Python number.
  static Shapes shapes(Shape input, bool is_reduced) {
    Shape summary = input;
    if (input != Shape{-2}) {
      if (!input.empty()) input.pop_back();
      (summary = input).push_back(kSummaryFloats);
    }
    return {is_reduced ? Shape{1} : input, summary};
  }
};

// What a backward pass gets of those.
struct LossGradients {
  const RowSummary* summaries;
  Span dloss;
  int64_t step;  // From one row's to the next. It is 0 after a reduction.

  LossGradients(Arguments& args, int64_t rows) {
    summaries = summaries_of(args.next("summary"), rows);
    const Tensor& given = args.next("dloss");
    step = given.numel() != 1;
    dloss = given.floats(step ? rows : 1);
  }
};

// The inputs that both passes start with.
struct Logits {
  Tensor input;
  int64_t rows, classes;
  Span x;
  Targets targets;

  explicit Logits(Arguments& args)
      : input(args.next("input")), rows(input.rows()), classes(input.cols()), x(input.floats()) {
    const Tensor& target = args.next("target");
    targets.values =
        is_float(target.span.dtype) ? target.shaped_like(input).span : labels_of(target, rows);
    targets.weight = args.next("weight").optional_floats(classes);
    targets.classes = classes;
    targets.ignore_index = args.next("ignore_index").integer();
    targets.smoothing = args.next("label_smoothing").number();
  }
};

struct CrossEntropy : Logits {
  Losses losses;

  explicit CrossEntropy(Arguments& args, bool is_reduced = false)
      : Logits(args), losses(args, input, is_reduced) {}

  static Shapes output_shapes(InputShapes in) { return Losses::shapes(in.next(), false); }
};

// A mean divides by the weights of the labels that count, or for probabilities by the rows.
struct ReducedCrossEntropy : CrossEntropy {
  explicit ReducedCrossEntropy(Arguments& args) : CrossEntropy(args, /*is_reduced=*/true) {}

  static Shapes output_shapes(InputShapes in) { return Losses::shapes(in.next(), true); }
};

struct CrossEntropyGrad : Logits {
  LossGradients upstream;
  Span dx;

  explicit CrossEntropyGrad(Arguments& args)
      : Logits(args), upstream(args, rows), dx(args.next("dx").like(input)) {}

  static Shape output_shapes(InputShapes in) { return in.next(); }
};

namespace backend {
void run(const CrossEntropy& problem, void* stream);
void run(const CrossEntropyGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
