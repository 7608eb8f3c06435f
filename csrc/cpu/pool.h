// A sleeping thread pool. Unlike OpenMP's it survives fork(), which MindSpore's data workers use.
#pragma once

#include <cstdint>

namespace msf::cpu {

int thread_count();

void run_tasks(int64_t count, int64_t most_threads,
               void (*task)(const void* context, int64_t index), const void* context);

// Runs task(0) to task(count - 1) on any threads, with denormals flushed to zero, and rethrows the
// first exception. For reproducible bits, no sum's order may depend on thread_count().
template <class Task>
void parallel_for(int64_t count, int64_t most_threads, const Task& task) {
  run_tasks(
      count, most_threads,
      [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

template <class Task>
void parallel_for(int64_t count, const Task& task) {
  parallel_for(count, count, task);
}

// Runs one step on this thread, under the same floating-point mode as the tasks.
template <class Step>
void serially(const Step& step) {
  parallel_for(1, [&](int64_t) { step(); });
}

}  // namespace msf::cpu
