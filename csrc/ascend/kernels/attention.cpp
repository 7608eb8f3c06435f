// For each tile of keys the cube core makes the scores, the vector cores turn them into weights by
// an online softmax, the cube core multiplies those by the values, and the vector cores add that to
// the output.
#include "ascend/kernels/attention_operands.h"
#include "ascend/kernels/attention_scores.h"

namespace msf::ascend {

// A tile of queries against a tile of keys.
struct Step {
  Place at;
  int64_t number;          // Among all of this core's.
  bool is_first, is_last;  // Among those of its queries.
};

// Each side starts a step before it finishes the one before, so neither waits for the other's
// answer. That holds from one tile of queries to the next, too.
template <class Side>
class Staggered : Side {
 public:
  __aicore__ inline Staggered(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : Side(pipe, args, cube) {}

  __aicore__ inline void process(int64_t tile) {
    Place at = Side::heads_.query_tile(tile, kQueryTile);
    const int64_t keys = Side::heads_.keys_seen(at);
    for (; at.key < keys; at.key += kKeyTile) {
      at.width = lesser(keys - at.key, kKeyTile);
      const Step step{at, started_++, at.key == 0, at.key + at.width == keys};
      Side::start(step);
      if (step.number > 0) Side::finish(unfinished_);
      unfinished_ = step;
    }
    if (tile + Side::args_.tiles.cores >= Side::args_.tiles.count) Side::finish(unfinished_);
  }

 private:
  Step unfinished_{};
  int64_t started_ = 0;
};

// The queries stay in L1, and a step's products with the values add up in L0C.
template <class T>
class ForwardCube : protected ProductSide<T> {
 protected:
  using ProductSide<T>::args_, ProductSide<T>::heads_, ProductSide<T>::exchange_,
      ProductSide<T>::core_;

  __aicore__ inline ForwardCube(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : ProductSide<T>(pipe, args, cube), results_(pipe, 2, kQueryTile * kLongestSide) {}

  __aicore__ inline void start(const Step& step) {
    if (step.is_first) q_ = this->queries(args_.q, step.at);
    const Rows scores = exchange_.products(Exchange::kWide, step.number, step.at);
    for (int32_t col = 0; col < step.at.width; col += kLongestSide) {
      Operand<T> k = this->keys(args_.k, step.at.columns(col, kLongestSide));
      core_.product(columns_of(scores, col, kLongestSide), results_, q_, k.transposed());
      core_.release(k);
    }
    if (step.is_last) core_.release(q_);
    Exchange::from_cube(Exchange::kScoresReady, step.number);
  }

  __aicore__ inline void finish(const Step& step) {
    const Place& at = step.at;
    const Rows weights = exchange_.factors(Exchange::kWide, step.number, at);
    const LocalTensor<float> sum = results_.begin();
    for (int32_t col = 0; col < at.width; col += kLongestSide) {
      Operand<T> v = this->keys(args_.v, at.columns(col, kLongestSide));
      if (col == 0) Exchange::wait(Exchange::kWeightsReady, step.number);
      Operand<T> p = core_.fetch(columns_of(weights, col, kLongestSide), at.height);
      core_.multiply(sum, p, v, col == 0);
      core_.release(v);
      core_.release(p);
    }
    const Rows out = exchange_.products(Exchange::kNarrow, step.number, at.height, heads_.size);
    results_.finish(out, sum, at.height);
    Exchange::from_cube(Exchange::kOutputReady, step.number);
  }

 private:
  Results<T> results_;
  Operand<T> q_;
};

class ForwardVector : protected ScoreSide {
 protected:
  __aicore__ inline ForwardVector(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : ScoreSide(pipe, args, cube),
        scores_(core_.allocate(RowOps::kMostFloats)),
        out_(core_.allocate(kOwnQueries * kLargestHead)),
        found_(per_query()),
        softmax_{{per_query(), per_query(), per_query()}, {per_query(), per_query(), per_query()}} {
  }

  __aicore__ inline void start(const Step& step) {
    const Softmax &after = softmax_[step.number % 2], &before = softmax_[1 - step.number % 2];
    // Finite, so that a row with no key yet gives exp(-inf) and never -inf - -inf.
    step.is_first ? after.largest.fill(-3.4e38f) : after.largest.copy(before.largest);
    make_weights(step, after);
    if (step.is_first) return;
    const Floats rescale = after.rescale.first(step.at.height / 2);
    rescale.exp(rescale.sub(before.largest, after.largest));
    after.sum.first(rescale.count).plus(found_.first(rescale.count).mul(before.sum, rescale));
  }

  __aicore__ inline void finish(const Step& step) {
    const Softmax& softmax = softmax_[step.number % 2];
    const Place at = step.at.own_half();
    const Matrix out = shaped(out_, at.height, heads_.size);
    const Rows products =
        own_half(exchange_.products(Exchange::kNarrow, step.number, step.at.height, out.width));
    if (!step.is_first) rows_.multiply(out, softmax.rescale);
    Exchange::wait(Exchange::kOutputReady, step.number);
    const int32_t at_once = rows_in_tile(out.width);
    for (int32_t row = 0; row < out.height; row += at_once) {
      const Floats sum = out.rows(row, at_once);
      core_.load(step.is_first ? sum : scratch_, rows_of(products, row, at_once));
      if (!step.is_first) sum.plus(scratch_);
    }
    if (step.is_last) write_output(at, out, softmax);
  }

 private:
  // For each query after a step: its largest score, the sum of its weights, and what the step
  // multiplies the earlier weights by.
  struct Softmax {
    Floats largest, sum, rescale;
  };

  // Raises `largest`, and sets `sum` to that of this step's weights alone.
  __aicore__ inline void make_weights(const Step& step, const Softmax& softmax) {
    const Place own = step.at.own_half();
    const Rows products = own_half(exchange_.products(Exchange::kWide, step.number, step.at));
    const Rows weights = own_half(exchange_.factors(Exchange::kWide, step.number, step.at));
    const int32_t at_once = rows_in_tile(own.width) * (RowOps::kMostFloats / kTile);
    Exchange::wait(Exchange::kScoresReady, step.number);
    for (int32_t row = 0; row < own.height; row += at_once) {
      const Place at = own.rows(row, at_once);
      const Matrix scores = shaped(scores_, at);
      const Floats largest{softmax.largest.at[row], at.height}, sum{softmax.sum.at[row], at.height};
      load_scores(scores, at, rows_of(products, row, at_once));
      rows_.subtract(scores, largest.max(largest, rows_.maxima(found_, scores)));
      scores.exp(scores);
      store(rows_of(weights, row, at_once), scores);
      rows_.sums(sum, scores);
    }
    Exchange::from_vector(Exchange::kWeightsReady, step.number);
  }

  __aicore__ inline void write_output(const Place& at, const Matrix& out, const Softmax& softmax) {
    const int32_t queries = heads_.queries_at(at);
    if (queries == 0) return;
    const Floats norm = found_.first(at.height);
    norm.div(norm.fill(1), softmax.sum);
    core_.test.where(softmax.sum, CMPMODE::EQ, 0).pick(norm, softmax.sum, norm);
    rows_.multiply(out, norm);
    store(heads_.query_rows(args_.out, at), out);
    core_.store(args_.stats, heads_.per_query(at, 0, 2), softmax.largest.first(queries));
    core_.store(args_.stats, heads_.per_query(at, 1, 2), norm.first(queries));
  }

  const Floats scores_, out_, found_;
  const Softmax softmax_[2];  // Of the two steps under way.
};

template <class T>
using StaggeredCube = Staggered<ForwardCube<T>>;
using StaggeredVector = Staggered<ForwardVector>;

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_attention(MsfAttention args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  AscendC::TPipe pipe;
  msf::ascend::run_sides<msf::ascend::StaggeredCube, msf::ascend::StaggeredVector>(pipe, args);
}
