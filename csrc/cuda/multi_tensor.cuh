// The harness of multi-tensor ops: runs a rule (core/rule.h) all over a list of entries, with a
// block for each chunk.
#pragma once

#include "core/multi_tensor.h"
#include "cuda/reduce.cuh"

namespace msf::cuda {

constexpr int64_t kChunkSize = 8192;
constexpr int kChunkThreads = 256;

// A block's part of an entry. Its numbers count across the whole list.
template <int N>
struct Chunk {
  Span spans[N];
  int numel;
  int64_t tensor, index;
};

// As many entries as fit a kernel's arguments, however large they are. Each block finds its own
// entry among the running counts of chunks, where an empty one takes no room.
template <int N>
struct Batch {
  static constexpr int kCapacity = 3860 / (sizeof(Entry<N>) + sizeof(int));

  Entry<N> entries[kCapacity];
  int starts[kCapacity + 1];
  int count;
  int64_t first_tensor, first_chunk;

  Grid grid() const { return {starts[count], kChunkThreads, kBlockSumBytes}; }

  MSF_DEVICE Chunk<N> own_chunk() const {
    const int block = blockIdx.x;
    int slot = 0;
    for (int end = count; end - slot > 1;) {
      const int middle = (slot + end) / 2;
      (starts[middle] <= block ? slot : end) = middle;
    }
    const int64_t begin = (block - starts[slot]) * kChunkSize, left = entries[slot].numel - begin;
    Chunk<N> chunk;
    unrolled<N>([&](int i) { chunk.spans[i] = entries[slot].spans[i] + begin; });
    chunk.numel = static_cast<int>(left < kChunkSize ? left : kChunkSize);
    chunk.tensor = first_tensor + slot;
    chunk.index = first_chunk + block;
    return chunk;
  }
};

template <int N>
struct Batches : std::vector<Batch<N>> {
  int64_t chunks = 0;

  explicit Batches(const Entries<N>& entries) {
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i % Batch<N>::kCapacity == 0) this->push_back({{}, {}, 0, int64_t(i), chunks});
      Batch<N>& batch = this->back();
      chunks += ceil_div(entries[i].numel, kChunkSize);
      require(chunks <= INT_MAX, "the list", "is too large");
      batch.entries[batch.count++] = entries[i];
      batch.starts[batch.count] = static_cast<int>(chunks - batch.first_chunk);
    }
  }
};

// From `begin` on, in packs of kWidth. Returns where the last whole pack ends.
template <int kWidth, bool kAllFloat32, class Rule, int N, class Keep>
MSF_DEVICE int sweep_packs(const Rule& rule, const Chunk<N>& chunk, int begin, Keep keep) {
  constexpr int kCount = Rule::kCount;
  const auto span = [&](int i) {
    return Span{chunk.spans[i].data, kAllFloat32 ? DType::F32 : chunk.spans[i].dtype};
  };
  for (int at = begin + threadIdx.x * kWidth; at + kWidth <= chunk.numel;
       at += kChunkThreads * kWidth) {
    Floats<kWidth> packs[kCount] = {};
    unrolled<kCount>([&](int i) {
      if (Rule::allows(kRead, i) && rule.uses(i)) packs[i] = load<kWidth>(span(i), at);
    });
    unrolled<kWidth>([&](int lane) {
      float values[kCount];
      unrolled<kCount>([&](int i) { values[i] = packs[i][lane]; });
      call(rule, values);
      unrolled<kCount>([&](int i) { packs[i][lane] = values[i]; });
    });
    unrolled<kCount>([&](int i) {
      if (rule.uses(i)) keep(i, packs[i], span(i), at);
    });
  }
  return chunk.numel / kWidth * kWidth;
}

// All over a chunk: loads what the rule reads, applies it, and then calls keep(operand, its values,
// its span, element index) for each operand. It moves 16 bytes at a time, and single elements in a
// ragged end or an unaligned tensor.
template <class Rule, int N, class Keep>
MSF_DEVICE void sweep(const Rule& rule, const Chunk<N>& chunk, Keep keep) {
  static_assert(Rule::kCount <= N);
  if (!rule.acts()) return;
  bool is_aligned = true, is_float32 = true;
  unrolled<Rule::kCount>([&](int i) {
    is_aligned &= are_aligned(chunk.spans[i]);
    is_float32 &= chunk.spans[i].dtype == DType::F32;
  });
  int done = 0;
  if (is_aligned) {
    done = is_float32 ? sweep_packs<4, true>(rule, chunk, 0, keep)
                      : sweep_packs<8, false>(rule, chunk, 0, keep);
  }
  sweep_packs<1, false>(rule, chunk, done, keep);
}

template <class Rule, int N, class... Settings>
__global__ void update_kernel(const Batch<N> batch, Settings... settings) {
  const Chunk<N> chunk = batch.own_chunk();
  sweep(Rule(chunk.tensor, settings...), chunk, [](int operand, auto values, Span span, int at) {
    if (Rule::allows(kWritten, operand)) store(span, at, values);
  });
}

template <class Rule, int N, class... Settings>
__global__ void squares_kernel(const Batch<N> batch, float* partials, Settings... settings) {
  constexpr int kCount = Rule::kSummed;
  const Chunk<N> chunk = batch.own_chunk();
  Floats<kCount> sums{};
  sweep(Rule(chunk.tensor, settings...), chunk, [&](int operand, auto x, Span, int) {
    if (operand >= kCount) return;
    unrolled<decltype(x)::kWidth>([&](int lane) { sums[operand] += x[lane] * x[lane]; });
  });
  sums = block_sum(sums);
  if (threadIdx.x > 0) return;
  unrolled<kCount>([&](int i) { partials[chunk.index * kCount + i] = sums[i]; });
}

// Applies Rule(the entry's number, settings...), and stores what it writes.
template <class Rule, int N, class... Settings>
void update(const Batch<N>& batch, void* stream, Settings... settings) {
  launch(update_kernel<Rule, N, Settings...>, batch.grid(), stream, batch, settings...);
}

// The first pass of a norm. For each chunk of the list, `partials` gets a sum of squares for each
// summed operand, as the rule leaves it.
template <class Rule, int N, class... Settings>
void sum_squares(const Batch<N>& batch, float* partials, void* stream, Settings... settings) {
  launch(squares_kernel<Rule, N, Settings...>, batch.grid(), stream, batch, partials, settings...);
}

// The second pass, by one block and in double: each operand's norm over `chunks` chunks.
template <int kCount>
MSF_DEVICE Pack<double, kCount> norms(const float* partials, int64_t chunks) {
  Pack<double, kCount> sums{};
  for (int64_t chunk = threadIdx.x; chunk < chunks; chunk += kChunkThreads) {
    unrolled<kCount>([&](int i) { sums[i] += partials[chunk * kCount + i]; });
  }
  sums = block_sum(sums);
  unrolled<kCount>([&](int i) { sums[i] = sqrt(sums[i]); });
  return sums;
}

}  // namespace msf::cuda
