// For each tile of keys the cube core makes the scores, the vector cores turn them into weights by
// an online softmax, the cube core multiplies those by the values, and the vector cores add that to
// the output. Each side starts on the next tile before it finishes this one, so both stay busy.
#include "ascend/kernels/attention_scores.h"
#include "ascend/kernels/cube_core.h"

namespace msf::ascend {

template <class T>
class ForwardCube {
 public:
  __aicore__ inline ForwardCube(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : args_(args), heads_(args), exchange_(args, cube), core_(pipe) {}

  __aicore__ inline void process(int64_t tile) {
    Place at = heads_.query_tile(tile, kQueryTile);
    const int64_t steps = heads_.key_steps(at, kKeyTile);
    make_scores(at, 0);
    for (int64_t step = 0; step < steps; ++step) {
      if (step + 1 < steps) make_scores(at, step + 1);
      at.key = step * kKeyTile;
      Exchange::wait(Exchange::kWeightsReady);
      core_.product(exchange_.products(1, step, heads_.size),
                    {exchange_.factors(0, step, kKeyTile), kQueryTile, false},
                    {heads_.key_rows(args_.v, at, kKeyTile), kKeyTile, false});
      Exchange::from_cube(Exchange::kOutputReady);
    }
  }

 private:
  __aicore__ inline void make_scores(Place at, int64_t step) {
    at.key = step * kKeyTile;
    core_.product(exchange_.products(0, step, kKeyTile),
                  {heads_.query_rows(args_.q, at, kQueryTile), kQueryTile, false},
                  {heads_.key_rows(args_.k, at, kKeyTile), kKeyTile, true});
    Exchange::from_cube(Exchange::kScoresReady);
  }

  const MsfAttention& args_;
  const Heads heads_;
  const Exchange exchange_;
  CubeCore<T> core_;
};

class ForwardVector : ScoreSide {
 public:
  __aicore__ inline ForwardVector(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : ScoreSide(pipe, args, cube, kKeyTile),
        out_(core_.allocate(kOwnQueries * heads_.size)),
        largest_(per_query()),
        sum_(per_query()),
        found_(per_query()),
        rescale_{per_query(), per_query()} {}

  __aicore__ inline void process(int64_t tile) {
    const Place whole = heads_.query_tile(tile, kQueryTile), at = own(whole);
    const int64_t steps = heads_.key_steps(whole, kKeyTile);
    // Finite, so that a row with no key yet gives exp(-inf) and never -inf - -inf.
    largest_.fill(-3.4e38f);
    sum_.fill(0);
    out_.fill(0);
    make_weights(at, 0);
    for (int64_t step = 0; step < steps; ++step) {
      if (step + 1 < steps) make_weights(at, step + 1);
      rows_.multiply(out_, rescale_[step % 2]);
      Exchange::wait(Exchange::kOutputReady);
      out_.plus(core_.load(scratch_, Exchange::own_half(exchange_.products(1, step, heads_.size))));
    }
    finish(at);
  }

 private:
  __aicore__ inline void make_weights(Place at, int64_t step) {
    at.key = step * kKeyTile;
    load_scores(at, step);
    const Floats rescale = rescale_[step % 2].copy(largest_);
    largest_.max(largest_, rows_.maxima(found_, scores_));
    rescale.exp(rescale.sub(rescale, largest_));
    rows_.subtract(scores_, largest_);
    core_.store(Exchange::own_half(exchange_.factors(0, step, kKeyTile)), scores_.exp(scores_));
    Exchange::from_vector(Exchange::kWeightsReady);
    sum_.times(rescale).plus(rows_.sums(found_, scores_));
  }

  __aicore__ inline void finish(const Place& at) {
    const int32_t queries = heads_.queries_at(at, kOwnQueries);
    if (queries == 0) return;
    const Floats norm = found_.div(found_.fill(1), sum_);
    core_.test.where(sum_, CMPMODE::EQ, 0).pick(norm, sum_, norm);
    rows_.multiply(out_, norm);
    core_.store(heads_.query_rows(args_.out, at, kOwnQueries), out_);
    core_.store(args_.stats, heads_.per_query(at, 0, 2), largest_.first(queries));
    core_.store(args_.stats, heads_.per_query(at, 1, 2), norm.first(queries));
  }

  const Floats out_, largest_, sum_, found_, rescale_[2];
};

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_attention(MsfAttention args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  AscendC::TPipe pipe;
  msf::ascend::run_sides<msf::ascend::ForwardCube, msf::ascend::ForwardVector>(pipe, args);
}
