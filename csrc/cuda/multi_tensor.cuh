// The harness under EMA, LARS and clipping: a block for each chunk of a list of tensors.
#pragma once

#include <vector>

#include "cuda/reduce.cuh"

namespace msf::cuda {

constexpr int64_t kChunkSize = 8192;
constexpr int kChunkThreads = 256;

// Indices count across the whole list.
struct Chunk {
  int slot;  // Of its tensor, in the batch.
  int numel;
  int64_t begin, tensor, index;
};

// As many tensors as fit a kernel's arguments, however large they are. Each block finds its own
// tensor among the running counts of chunks, where an empty one takes no room.
template <class Tensor>
struct Batch {
  static constexpr int kCapacity = 3900 / (sizeof(Tensor) + sizeof(int));

  Tensor tensors[kCapacity];
  int starts[kCapacity + 1];
  int count;
  int64_t first_tensor, first_chunk;

  Grid grid() const { return {starts[count], kChunkThreads, kBlockSumBytes}; }

  MSF_DEVICE Chunk own_chunk() const {
    const int block = blockIdx.x;
    int slot = 0;
    for (int end = count; end - slot > 1;) {
      const int middle = (slot + end) / 2;
      (starts[middle] <= block ? slot : end) = middle;
    }
    const int64_t begin = (block - starts[slot]) * kChunkSize, left = tensors[slot].numel - begin;
    const int numel = static_cast<int>(left < kChunkSize ? left : kChunkSize);
    return {slot, numel, begin, first_tensor + slot, first_chunk + block};
  }
};

template <class Tensor>
struct Batches : std::vector<Batch<Tensor>> {
  int64_t chunks = 0;

  explicit Batches(const std::vector<Tensor>& tensors) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (i % Batch<Tensor>::kCapacity == 0) this->push_back({{}, {}, 0, int64_t(i), chunks});
      Batch<Tensor>& batch = this->back();
      chunks += ceil_div(tensors[i].numel, kChunkSize);
      require(chunks <= INT_MAX, "the list", "is too large");
      batch.tensors[batch.count++] = tensors[i];
      batch.starts[batch.count] = static_cast<int>(chunks - batch.first_chunk);
    }
  }
};

// N elements of one of a chunk's tensors.
template <int N>
struct Cursor {
  static constexpr int kWidth = N;
  Span span;
  int at;

  MSF_DEVICE Floats<N> get() const { return load<N>(span, at); }
  MSF_DEVICE void set(const Floats<N> values) const { store(span, at, values); }
};

// Returns where its last whole pack ends.
template <int N, class Body, class... Spans>
MSF_DEVICE int sweep(int begin, int end, Body body, Spans... spans) {
  for (int at = begin + threadIdx.x * N; at + N <= end; at += kChunkThreads * N) {
    body(Cursor<N>{spans, at}...);
  }
  return end / N * N;
}

// Calls body(a Cursor for each span) all over the chunk: on 16 bytes at a time, and on single
// elements in a ragged end or an unaligned tensor.
template <class Body, class... Spans>
MSF_DEVICE void for_each_pack(const Chunk& chunk, Body body, Spans... spans) {
  ((spans = spans + chunk.begin), ...);
  int done = 0;
  if (are_aligned(spans...)) {
    done = ((spans.dtype == DType::F32) && ...)
               ? sweep<4>(0, chunk.numel, body, Span{spans.data, DType::F32}...)
               : sweep<8>(0, chunk.numel, body, spans...);
  }
  sweep<1>(done, chunk.numel, body, spans...);
}

// The second pass of a norm: adds up `count` runs of N partial sums, in double.
template <int N>
MSF_DEVICE Pack<double, N> add_up_chunks(const float* partials, int64_t count) {
  Pack<double, N> sums{};
  for (int64_t chunk = threadIdx.x; chunk < count; chunk += kChunkThreads) {
    unrolled<N>([&](int i) { sums[i] += partials[chunk * N + i]; });
  }
  return block_sum(sums);
}

}  // namespace msf::cuda
