#include "core/entry_point.h"
#include "core/noise.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

struct OneLane {
  using Words = uint32_t;
  using Floats = float;

  static MSF_DEVICE void multiply(uint32_t x, uint32_t factor, uint32_t& high, uint32_t& low) {
    const uint64_t product = static_cast<uint64_t>(x) * factor;
    high = static_cast<uint32_t>(product >> 32), low = static_cast<uint32_t>(product);
  }

  static MSF_DEVICE float value_of(uint32_t x) { return static_cast<float>(x); }
  static MSF_DEVICE float with_bits(uint32_t x) { return same_bits<float>(x); }
  static MSF_DEVICE uint32_t bits_of(float x) { return same_bits<uint32_t>(x); }
};

// A thread takes a quad at a time, in one access unless it is ragged or unaligned.
__global__ void noise_kernel(const Batch<1> batch, const NoiseSettings settings) {
  static_assert(kChunkSize % 4 == 0);
  const Chunk<1> chunk = batch.own_chunk();
  const NoiseRule rule(chunk.tensor, settings);
  float* sums = chunk.spans[0].as<float>();
  const int64_t begin =
      sums - batch.entries[chunk.tensor - batch.first_tensor].spans[0].as<float>();
  for (int at = threadIdx.x * 4; at < chunk.numel; at += kChunkThreads * 4) {
    const Quad<float> drawn = rule.draw<OneLane>((begin + at) / 4);
    const Floats<4> z{{drawn.a, drawn.b, drawn.c, drawn.d}};
    if (at + 4 <= chunk.numel && are_aligned(chunk.spans[0])) {
      Floats<4> quad = pack_at<4>(sums + at);
      unrolled<4>([&](int i) { quad[i] = rule(quad[i], z[i]); });
      store_whole(sums + at, quad);
    } else {
      unrolled<4>([&](int i) {
        if (at + i < chunk.numel) sums[at + i] = rule(sums[at + i], z[i]);
      });
    }
  }
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const AddNoise& p, void* stream) {
  using namespace cuda;
  for (const auto& batch : Batches<1>(p.sums)) {
    launch(noise_kernel, batch.grid(), stream, batch, p.settings);
  }
}

MSF_ENTRY_POINT(AddNoise)
