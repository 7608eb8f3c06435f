// Small kernels with one fault each: `faulty_cuda <kernel> <1 for the fault, 0 for its cure>`.
#include <cstdio>
#include <map>
#include <numeric>
#include <vector>

#include "cuda/reduce.cuh"

namespace msf::cuda {
namespace {

constexpr int kCount = 64;
constexpr int kBlocks = 600;  // More than ThreadSanitizer watches. All do the same work.

// Each reverses `in` into `out`.

__global__ void missing_barrier(const float* in, float* out, bool is_faulty) {
  auto& staged = shared<float[kCount]>();
  staged[threadIdx.x] = in[threadIdx.x];
  if (!is_faulty) __syncthreads();
  out[threadIdx.x] = staged[kCount - 1 - threadIdx.x];
}

// The values come out right in the order in which the emulator runs warps.
__global__ void lucky_race(const float* in, float* out, bool is_faulty) {
  auto& staged = shared<float[kCount]>();
  if (threadIdx.x == 0) unrolled<kCount>([&](int i) { staged[i] = in[i]; });
  if (!is_faulty) __syncthreads();
  out[threadIdx.x] = staged[kCount - 1 - threadIdx.x];
}

template <int kBlock>
__global__ void race_in_one_block(const float* in, float* out, bool is_faulty) {
  lucky_race(in, out, is_faulty && blockIdx.x == kBlock);
}

__global__ void overread(const float* in, float* out, bool is_faulty) {
  const float next = is_faulty || threadIdx.x + 1 < kCount ? in[threadIdx.x + 1] : 0;
  out[kCount - 1 - threadIdx.x] = next == -1 ? 0 : in[threadIdx.x];
}

__global__ void shared_overrun(const float* in, float* out, bool is_faulty) {
  float* own = &shared<float>() + threadIdx.x + is_faulty;
  *own = in[threadIdx.x];
  __syncthreads();
  out[kCount - 1 - threadIdx.x] = *own;
}

__global__ void misaligned_load(const float* in, float* out, bool is_faulty) {
  const int i = threadIdx.x, first = is_faulty ? min(i, kCount - 4) : i / 4 * 4;
  const Floats<4> four = pack_at<4>(in + first);
  out[kCount - 1 - i] = four[i - first];
}

__global__ void missing_wait(const float* in, float* out, bool is_faulty) {
  float& own = shared<float[kCount]>()[threadIdx.x];
  copy_async<4>(&own, in + threadIdx.x, true);
  if (!is_faulty) wait_for_copies();
  out[kCount - 1 - threadIdx.x] = own;
  wait_for_copies();
}

__global__ void divergent_barrier(const float* in, float* out, bool is_faulty) {
  if (!is_faulty || threadIdx.x < kWarp) __syncthreads();
  out[kCount - 1 - threadIdx.x] = in[threadIdx.x];
}

__global__ void divergent_shuffle(const float* in, float* out, bool is_faulty) {
  if (is_faulty && threadIdx.x == 5) return;
  out[threadIdx.x ^ kWarp] = __shfl_xor_sync(kAllLanes, in[threadIdx.x], kWarp - 1);
}

}  // namespace
}  // namespace msf::cuda

int main(int, char** argv) try {
  using namespace msf::cuda;
#define NAMED(kernel) {#kernel, kernel}
  const std::map<std::string, decltype(&overread)> kernels = {
      NAMED(missing_barrier),
      NAMED(lucky_race),
      NAMED(overread),
      NAMED(shared_overrun),
      NAMED(misaligned_load),
      NAMED(missing_wait),
      NAMED(divergent_barrier),
      NAMED(divergent_shuffle),
      {"race_in_first_block", race_in_one_block<0>},
      {"race_in_last_block", race_in_one_block<kBlocks - 1>}};
  std::vector<float> in(kCount), out(kCount);
  std::iota(in.begin(), in.end(), 0.0f);
  launch(kernels.at(argv[1]), {kBlocks, kCount, sizeof(float[kCount])}, nullptr, in.data(),
         out.data(), argv[2][0] == '1');
  if (std::equal(in.rbegin(), in.rend(), out.begin())) return 0;
  throw std::runtime_error("wrong values");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
