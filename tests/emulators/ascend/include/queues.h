// Flags and barriers, and the queues that set and await flags on a kernel's behalf.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "tensors.h"

namespace AscendC {

using TEventID = int8_t;

#define EVENT(from, to) from##_##to = PIPE_##from * 8 + PIPE_##to
#define BOTH_WAYS(a, b) EVENT(a, b), EVENT(b, a)
enum class HardEvent {
  BOTH_WAYS(MTE2, V),
  BOTH_WAYS(V, MTE3),
  BOTH_WAYS(MTE2, MTE3),
  BOTH_WAYS(V, S),
  BOTH_WAYS(MTE2, S),
  BOTH_WAYS(S, MTE3),
  BOTH_WAYS(MTE2, MTE1),
  BOTH_WAYS(MTE1, M),
  BOTH_WAYS(M, FIX),
};
#undef BOTH_WAYS
#undef EVENT

enum class TPosition { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1 };

}  // namespace AscendC

namespace npu {

constexpr pipe_t source(AscendC::HardEvent event) { return pipe_t(int(event) / 8); }
constexpr pipe_t target(AscendC::HardEvent event) { return pipe_t(int(event) % 8); }

struct Position {
  Memory memory;
  pipe_t producer, consumer;
};
constexpr Position kPositions[] = {{kUB, PIPE_MTE2, PIPE_V},    {kUB, PIPE_V, PIPE_MTE3},
                                   {kUB, PIPE_V, PIPE_V},       {kL1, PIPE_MTE2, PIPE_MTE1},
                                   {kL1, PIPE_MTE2, PIPE_MTE1}, {kL0A, PIPE_MTE1, PIPE_M},
                                   {kL0B, PIPE_MTE1, PIPE_M},   {kL0C, PIPE_M, PIPE_FIX}};

// A flag that is set now, and awaited by whoever takes the buffer next.
struct Handover {
  pipe_t from, to;
  int id;

  Handover(pipe_t from, pipe_t to) : from(from), to(to), id(free_event(from, to, true)) {
    set_flag(from, to, id);
  }
  void await() const {
    wait_flag(from, to, id);
    release_event(from, to, id);
  }
};

struct QueueBuffer {
  View view;
  bool is_held = false;
  std::optional<Handover> handover{};

  void take() {
    if (handover) handover->await();
    handover.reset();
  }
};

// The pipe owns it, since a queue may die before the pipe's destructor has awaited its flags.
struct Queue {
  std::vector<QueueBuffer> buffers;
  std::deque<QueueBuffer*> waiting;
  size_t next = 0;

  QueueBuffer& owner_of(const View& view) {
    for (QueueBuffer& buffer : buffers) {
      if (buffer.view.at == view.at && buffer.is_held) return buffer;
    }
    fail("a tensor that this queue has not handed out");
    return buffers[0];
  }
};

}  // namespace npu

namespace AscendC {

template <HardEvent event>
void SetFlag(int32_t eventID) {
  npu::set_flag(npu::source(event), npu::target(event), eventID);
}

template <HardEvent event>
void WaitFlag(int32_t eventID) {
  npu::wait_flag(npu::source(event), npu::target(event), eventID);
}

template <pipe_t pipe>
void PipeBarrier() {
  static_assert(pipe != PIPE_S, "the scalar pipe has no barrier");
  npu::barrier(pipe);
}

template <uint8_t modeId, pipe_t pipe>
void CrossCoreSetFlag(uint16_t flagId) {
  static_assert(modeId == 2 && pipe != PIPE_S && pipe != PIPE_ALL);
  npu::set_cross_core_flag(pipe, flagId);
}

inline void CrossCoreWaitFlag(uint16_t flagId) { npu::wait_cross_core_flag(flagId); }

template <TPosition pos>
class TBuf {
 public:
  template <class T>
  LocalTensor<T> Get() {
    return {{view_}};
  }

 private:
  friend class TPipe;
  npu::View view_;
};

template <TPosition pos, int32_t depth>
class TQue {
 public:
  template <class T>
  LocalTensor<T> AllocTensor() {
    for (size_t tried = 0; tried < queue_->buffers.size(); ++tried) {
      npu::QueueBuffer& buffer = queue_->buffers[queue_->next++ % queue_->buffers.size()];
      if (buffer.is_held) continue;
      buffer.is_held = true;
      buffer.take();
      npu::hold_buffers(1);
      return {{buffer.view}};
    }
    npu::fail("a queue has no free buffer");
    return {};
  }

  template <class T>
  bool EnQue(const LocalTensor<T>& tensor) {
    npu::expect(queue_->waiting.size() < depth, "a queue is full");
    queue_->waiting.push_back(&queue_->owner_of(tensor.view));
    queue_->waiting.back()->handover.emplace(kAt.producer, kAt.consumer);
    return true;
  }

  template <class T>
  LocalTensor<T> DeQue() {
    npu::expect(!queue_->waiting.empty(), "a queue is empty");
    npu::QueueBuffer& buffer = *queue_->waiting.front();
    queue_->waiting.pop_front();
    buffer.take();
    return {{buffer.view}};
  }

  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    npu::QueueBuffer& buffer = queue_->owner_of(tensor.view);
    buffer.is_held = false;
    buffer.handover.emplace(kAt.consumer, kAt.producer);
    npu::hold_buffers(-1);
  }

 private:
  friend class TPipe;
  static constexpr npu::Position kAt = npu::kPositions[int(pos)];
  npu::Queue* queue_ = nullptr;
};

class TPipe {
 public:
  TPipe() {
    npu::expect(!npu::current_pipe(), "a second TPipe");
    npu::current_pipe() = this;
    // On a cube core it keeps three of the ids that free the buffers of L0A and L0B.
    for (int i = 0; npu::is_cube() && i < 3; ++i) npu::free_event(PIPE_M, PIPE_MTE1, true);
  }
  ~TPipe() {
    for (npu::Queue& queue : queues_) {
      for (npu::QueueBuffer& buffer : queue.buffers) buffer.take();
    }
  }

  template <TPosition pos, int32_t depth>
  bool InitBuffer(TQue<pos, depth>& que, uint8_t num, uint32_t len) {
    npu::expect((per_position_[int(pos)] += num) <= 8, "more than 8 queue buffers in a position");
    que.queue_ = &queues_.emplace_back();
    while (num--) que.queue_->buffers.push_back({npu::allocate(que.kAt.memory, len)});
    return true;
  }

  template <TPosition pos>
  bool InitBuffer(TBuf<pos>& buf, uint32_t len) {
    buf.view_ = npu::allocate(npu::kPositions[int(pos)].memory, len);
    return true;
  }

  TEventID FetchEventID(HardEvent evt) {
    return npu::free_event(npu::source(evt), npu::target(evt), false);
  }

 private:
  std::deque<npu::Queue> queues_;
  int per_position_[8] = {};
};

inline TPipe* GetTPipePtr() { return static_cast<TPipe*>(npu::current_pipe()); }

}  // namespace AscendC
