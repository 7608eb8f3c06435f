// The cross-entropy of the logits input @ weight.T + bias, which exist only a chunk at a time.
//
// The products of a backward pass share their chunks, so all gradients come from one entry point.
// It has a twin for a frozen weight.
#pragma once

#include "core/cross_entropy.h"
#include "core/dense.h"

namespace msf {

namespace backend {
int64_t logits_workspace(int64_t rows, int64_t classes);  // In floats.
}

// The inputs that every entry point starts with.
struct Classifier {
  Tensor input, matrix;
  int64_t rows, inputs, classes;
  Span x, weight, bias;
  Targets targets{};

  explicit Classifier(Arguments& args) : input(args.next("input")), matrix(args.next("weight")) {
    x = input.floats();
    weight = matrix.floats();
    const DenseSizes sizes(input, matrix);
    rows = sizes.rows, inputs = sizes.inputs, classes = sizes.outputs;
    targets.values = labels_of(args.next("target"), rows);
    bias = args.next("bias").optional_floats(classes);
    targets.classes = classes;
    targets.ignore_index = args.next("ignore_index").integer();
    targets.smoothing = args.next("label_smoothing").number();
  }
};

// Without a bias, dbias is zeros.
struct ClassifierGradients {
  Span dx{}, dweight{};
  float* dbias = nullptr;

  ClassifierGradients(Arguments& args, const Classifier& of, bool is_frozen) {
    dx = args.next("dx").like(of.input);
    dbias = args.next("dbias").float32s(of.classes);
    if (!is_frozen) dweight = args.next("dweight").like(of.matrix);
  }
};

// Lists the shapes of an entry point's outputs.
class ClassifierShapes {
 public:
  explicit ClassifierShapes(InputShapes in) : input_(in.next()), weight_(in.next()) {}

  ClassifierShapes& losses(bool is_reduced) {
    shapes_ = Losses::shapes(input_, is_reduced);
    return *this;
  }

  ClassifierShapes& gradients(bool is_frozen) {
    shapes_.insert(shapes_.end(), {input_, Shape{classes()}});
    if (!is_frozen) shapes_.push_back(weight_);
    return *this;
  }

  Shapes and_workspace() {
    const bool is_sized = is_known(input_) && classes() >= 0;
    shapes_.push_back(is_sized
                          ? workspace_shape(backend::logits_workspace(row_count(input_), classes()))
                          : Shape{-1});
    return shapes_;
  }

 private:
  int64_t classes() const { return weight_.size() == 2 ? weight_[0] : -1; }

  Shape input_, weight_;
  Shapes shapes_;
};

struct LinearCrossEntropy : Classifier {
  Losses losses;
  Tensor scratch;

  explicit LinearCrossEntropy(Arguments& args, bool is_reduced = false)
      : Classifier(args), losses(args, input, is_reduced), scratch(args.next("workspace")) {}

  static Shapes output_shapes(InputShapes in) {
    return ClassifierShapes(in).losses(false).and_workspace();
  }
};

struct ReducedLinearCrossEntropy : LinearCrossEntropy {
  explicit ReducedLinearCrossEntropy(Arguments& args)
      : LinearCrossEntropy(args, /*is_reduced=*/true) {}

  static Shapes output_shapes(InputShapes in) {
    return ClassifierShapes(in).losses(true).and_workspace();
  }
};

// It computes the logits again.
struct LinearCrossEntropyGrad : Classifier {
  LossGradients upstream;
  ClassifierGradients gradients;
  Tensor scratch;

  explicit LinearCrossEntropyGrad(Arguments& args, bool is_frozen = false)
      : Classifier(args),
        upstream(args, rows),
        gradients(args, *this, is_frozen),
        scratch(args.next("workspace")) {}

  static Shapes output_shapes(InputShapes in, bool is_frozen = false) {
    return ClassifierShapes(in).gradients(is_frozen).and_workspace();
  }
};

// A reduced loss and its gradients at once, which spares that product. It adds up in dweight, which
// must therefore be float32.
struct LinearCrossEntropyAndGrad : Classifier {
  Losses losses;
  ClassifierGradients gradients;
  Tensor scratch;

  explicit LinearCrossEntropyAndGrad(Arguments& args, bool is_frozen = false)
      : Classifier(args),
        losses(args, input, /*is_reduced=*/true),
        gradients(args, *this, is_frozen),
        scratch(args.next("workspace")) {
    require(is_frozen || weight.dtype == DType::F32, "weight", "must be float32");
  }

  static Shapes output_shapes(InputShapes in, bool is_frozen = false) {
    return ClassifierShapes(in).losses(true).gradients(is_frozen).and_workspace();
  }
};

template <class Problem>
struct Frozen : Problem {
  explicit Frozen(Arguments& args) : Problem(args, /*is_frozen=*/true) {}

  static Shapes output_shapes(InputShapes in) { return Problem::output_shapes(in, true); }
};
using FrozenLinearCrossEntropyGrad = Frozen<LinearCrossEntropyGrad>;
using FrozenLinearCrossEntropyAndGrad = Frozen<LinearCrossEntropyAndGrad>;

namespace backend {
void run(const LinearCrossEntropy& problem, void* stream);
void run(const LinearCrossEntropyGrad& problem, void* stream);
void run(const LinearCrossEntropyAndGrad& problem, void* stream);
}  // namespace backend

}  // namespace msf
