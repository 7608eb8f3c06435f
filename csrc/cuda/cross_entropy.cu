// A block takes a row. Each thread keeps an online softmax of its own packs, and those then merge.
#include "core/cross_entropy.h"
#include "core/entry_point.h"
#include "cuda/reduce.cuh"

namespace msf::cuda {
namespace {

constexpr int kThreads = 512;  // At most.

MSF_DEVICE float value_at(Span values, int64_t i) { return load<1>(values, i)[0]; }

MSF_DEVICE float fast_exp(float x) { return exp2_approx(x * 1.44269504f); }

MSF_DEVICE float label_weight(const RowTarget& target) {
  return target.weight && target.label >= 0 ? value_at(target.weight, target.label) : 1;
}

// q, less what a label adds to its own class.
MSF_DEVICE float spread_mass(const RowTarget& target, int64_t i) {
  float q = target.floor;
  if (target.probabilities) q += target.keep * value_at(target.probabilities, i);
  return target.weight ? q * value_at(target.weight, i) : q;
}

// Calls body(column, Packing) for this thread's share of the row that starts at element `start`.
// A vocabulary's size is often odd, so the ends of a row go one by one and the rest is aligned.
template <class T, int N, class Body>
MSF_DEVICE void for_each_pack(int64_t start, int64_t cols, Body body) {
  const int64_t to_boundary = (N - start % N) % N, head = to_boundary < cols ? to_boundary : cols;
  const int64_t tail = head + (cols - head) / N * N, thread = threadIdx.x;
  for (int64_t col = head + thread * N; col < tail; col += blockDim.x * N) {
    body(col, Packing<T, N>{});
  }
  if (thread < head + cols - tail) {
    body(thread < head ? thread : tail + thread - head, Packing<T, 1>{});
  }
}

MSF_DEVICE OnlineSoftmax merged_over_warp(OnlineSoftmax part) {
  float top = part.max;
  for (int other = kWarp / 2; other > 0; other /= 2) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, other));
  }
  part.raise_to(top);
  return {top, lane_sum<kWarp>(part.sum), lane_sum<kWarp>(part.mass), lane_sum<kWarp>(part.gap)};
}

// The first thread gets the whole.
MSF_DEVICE OnlineSoftmax merged_over_block(OnlineSoftmax part) {
  part = merged_over_warp(part);
  if (blockDim.x == kWarp) return part;
  auto& of_warp = shared<OnlineSoftmax[kWarp]>();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = part;
  __syncthreads();
  if (threadIdx.x >= kWarp) return part;
  return merged_over_warp(threadIdx.x < blockDim.x / kWarp ? of_warp[threadIdx.x]
                                                           : OnlineSoftmax{});
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) cross_entropy_kernel(const CrossEntropy p) {
  const int64_t row = blockIdx.x, start = row * p.classes;
  const RowTarget target = p.targets[row];
  const T* x = p.x.as<T>() + start;
  OnlineSoftmax part;
  for_each_pack<T, N>(start, target.is_ignored ? 0 : p.classes, [&](int64_t col, auto packing) {
    constexpr int kWidth = decltype(packing)::kWidth;
    const Floats<kWidth> v = widen(pack_at<kWidth>(x + col));
    float top = v[0];
    unrolled<kWidth>([&](int i) { top = fmaxf(top, v[i]); });
    part.raise_to(top);
    unrolled<kWidth>([&](int i) { part.sum += fast_exp(v[i] - part.max); });
    if (!target.is_spread()) return;
    unrolled<kWidth>([&](int i) { part.add_mass(spread_mass(target, col + i), v[i]); });
  });
  OnlineSoftmax whole = merged_over_block(part);
  if (threadIdx.x != 0) return;

  RowSummary summary{};
  if (!target.is_ignored) {
    const float at_label = target.label >= 0 ? widen(x[target.label]) : 0;
    if (!target.probabilities) whole.add_mass(target.keep * label_weight(target), at_label);
    summary = whole.summary();
    if (p.losses.is_mean) summary.share = label_weight(target);
  }
  p.losses.summaries[row] = summary;
  if (!p.losses.is_mean) store(p.losses.values, row, Floats<1>{summary.loss});
}

// One block takes all the rows, so each thread loads several before it uses any.
constexpr int kReducingThreads = 1024, kRowsInFlight = 8;

// Calls use(row, what fetch(row) gave) for this thread's rows.
template <class Fetch, class Use>
MSF_DEVICE void for_each_row(int64_t rows, Fetch fetch, Use use) {
  for (int64_t first = threadIdx.x; first < rows; first += kRowsInFlight * blockDim.x) {
    const auto row = [&](int i) { return first + i * blockDim.x; };
    decltype(fetch(first)) fetched[kRowsInFlight];
    unrolled<kRowsInFlight>([&](int i) { fetched[i] = fetch(row(i) < rows ? row(i) : first); });
    unrolled<kRowsInFlight>([&](int i) {
      if (row(i) < rows) use(row(i), fetched[i]);
    });
  }
}

// It finds in each `share` what the row adds to a mean's divisor, and leaves the true share there.
__global__ void __launch_bounds__(kReducingThreads, 1) reduce_losses_kernel(const CrossEntropy p) {
  RowSummary* summaries = p.losses.summaries;
  Pack<double, 2> sums{};
  for_each_row(
      p.rows, [&](int64_t row) { return Floats<2>{{summaries[row].loss, summaries[row].share}}; },
      [&](int64_t, Floats<2> row) { sums[0] += row[0], sums[1] += row[1]; });
  sums = block_sum(sums);
  const double total = sums[0], divisor = *p.losses.is_mean ? sums[1] : 1;
  const float share = static_cast<float>(1 / divisor);
  for_each_row(
      p.rows, [&](int64_t row) { return p.targets[row].is_ignored; },
      [&](int64_t row, bool is_ignored) { summaries[row].share = is_ignored ? 0 : share; });
  if (threadIdx.x == 0) store(p.losses.values, 0, Floats<1>{static_cast<float>(total / divisor)});
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) cross_entropy_grad_kernel(const CrossEntropyGrad p) {
  const int64_t row = blockIdx.x, start = row * p.classes;
  const RowTarget target = p.targets[row];
  const RowSummary summary = p.upstream.summaries[row];
  const float dloss = value_at(p.upstream.dloss, row * p.upstream.step) * summary.share;
  const float label_mass = target.keep * label_weight(target);
  for_each_pack<T, N>(start, p.classes, [&](int64_t col, auto packing) {
    constexpr int kWidth = decltype(packing)::kWidth;
    Floats<kWidth> v{};
    if (!target.is_ignored) {
      v = widen(pack_at<kWidth>(p.x.as<T>() + start + col));
      unrolled<kWidth>([&](int i) {
        float q = col + i == target.label ? label_mass : 0;
        if (target.is_spread()) q += spread_mass(target, col + i);
        v[i] = dloss * (summary.gain * fast_exp(v[i] - summary.max) - q);
      });
    }
    store_whole(p.dx.as<T>() + start + col, v);
  });
}

Grid block_per_row(const Logits& p, int classes_per_thread, size_t shared_bytes) {
  return {p.rows, whole_warps(ceil_div<int64_t>(p.classes, classes_per_thread), kThreads),
          shared_bytes};
}

constexpr int64_t kAnyWidth = 0;  // For with_packing: for_each_pack aligns each row by itself.

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const CrossEntropy& p, void* stream) {
  using namespace cuda;
  with_packing(p.x.dtype, kAnyWidth, are_aligned(p.x), [&](auto packing) {
    using P = decltype(packing);
    launch(cross_entropy_kernel<typename P::Element, P::kWidth>,
           block_per_row(p, 128, sizeof(OnlineSoftmax[kWarp])), stream, p);
  });
  if (!p.losses.is_mean) return;
  launch(reduce_losses_kernel, {1, whole_warps(p.rows, kReducingThreads), kBlockSumBytes}, stream,
         p);
}

void msf::backend::run(const CrossEntropyGrad& p, void* stream) {
  using namespace cuda;
  with_packing(p.x.dtype, kAnyWidth, are_aligned(p.x, p.dx), [&](auto packing) {
    using P = decltype(packing);
    launch(cross_entropy_grad_kernel<typename P::Element, P::kWidth>, block_per_row(p, 32, 0),
           stream, p);
  });
}

MSF_ENTRY_POINT(CrossEntropy)
MSF_ENTRY_POINT(ReducedCrossEntropy)
MSF_ENTRY_POINT(CrossEntropyGrad)
