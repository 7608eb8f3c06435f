#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace msf::cpu {
namespace {

// Denormals cost some CPUs a hundred cycles each, and late in training gradients are full of them.
// This also fixes the rounding mode, and gives the caller's flags back untouched.
class KernelFloatMode {
#if defined(__x86_64__)
  static constexpr unsigned kMaskExceptions = 0x1f80, kFlushInputs = 0x40, kFlushResults = 0x8000;
  const unsigned saved_ = _mm_getcsr();

 public:
  KernelFloatMode() { _mm_setcsr(kMaskExceptions | kFlushInputs | kFlushResults); }
  ~KernelFloatMode() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t control_, status_;

 public:
  KernelFloatMode() {
    asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control_), "=r"(status_));
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
  }
  ~KernelFloatMode() {
    asm volatile("msr fpcr, %0; msr fpsr, %1" : : "r"(control_), "r"(status_) : "memory");
  }
#endif
};

// The main thread's CPUs. The calling thread may be one that MindSpore has pinned to a single core.
bool process_affinity(cpu_set_t& cpus) {
  return sched_getaffinity(getpid(), sizeof cpus, &cpus) == 0;
}

struct Job {
  int64_t count;
  void (*task)(const void*, int64_t);
  const void* context;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void drain() noexcept {
    [[maybe_unused]] const KernelFloatMode mode;
    try {
      for (int64_t i; (i = next++) < count;) task(context, i);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
#ifdef __x86_64__
    _mm_sfence();  // Streaming stores are not ordered by a lock.
#endif
  }
};

// A kernel's passes follow each other within microseconds, which is less than a wake-up takes.
template <class Condition>
void spin_briefly_until(Condition holds) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + std::chrono::microseconds(100);
  while (!holds() && Clock::now() < deadline) std::this_thread::yield();
}

class Pool {
 public:
  // The caller works too, and waits only for helpers that woke in time to join.
  void run(Job& job, int helpers) {
    std::unique_lock owner(in_use_, std::try_to_lock);
    if (!owner) return job.drain();  // Another caller has the cores.

    grow(helpers);
    std::unique_lock lock(mutex_);
    job_ = &job;
    vacancies_ = helpers;
    lock.unlock();
    wake(helpers);
    job.drain();
    lock.lock();
    vacancies_ = 0;
    lock.unlock();
    spin_briefly_until([&] { return working_ == 0; });
    lock.lock();
    idle_.wait(lock, [&] { return working_ == 0; });
  }

 private:
  // One system call, where most are wanted: sixty would take longer than a small kernel.
  void wake(int helpers) {
    if (2 * helpers >= started_) return work_.notify_all();
    for (int i = 0; i < helpers; ++i) work_.notify_one();
  }

  void grow(int helpers) {
    try {
      for (; started_ < helpers; ++started_) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {
      // Out of threads: those that did start give the same result.
    }
  }

  void help() {
    cpu_set_t cpus;
    if (process_affinity(cpus)) sched_setaffinity(0, sizeof cpus, &cpus);
    pthread_setname_np(pthread_self(), "msf-kernels");
    std::unique_lock lock(mutex_);
    for (;;) {
      work_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job* job = job_;
      lock.unlock();
      job->drain();
      lock.lock();
      if (--working_ == 0) idle_.notify_one();
      lock.unlock();
      spin_briefly_until([&] { return vacancies_ > 0; });
      lock.lock();
    }
  }

  std::mutex in_use_, mutex_;
  std::condition_variable work_, idle_;
  Job* job_ = nullptr;
  int started_ = 0;
  std::atomic<int> vacancies_{0}, working_{0};  // Written under the mutex.
};

// Never destroyed, so that exit does not wait for it. A forked child has none of its threads, and
// perhaps a locked mutex, so it starts a new one.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

std::atomic<int> chosen_threads{0}, cpu_quota{INT_MAX};

}  // namespace

int thread_count() {
  if (const int chosen = chosen_threads) return chosen;
  cpu_set_t cpus;
  const int allowed =
      process_affinity(cpus) ? CPU_COUNT(&cpus) : std::thread::hardware_concurrency();
  return std::clamp<int>(allowed, 1, cpu_quota);
}

void run_tasks(int64_t count, int64_t most_threads, void (*task)(const void*, int64_t),
               const void* context) {
  Job job{count, task, context};
  const int64_t wanted = std::min(count, most_threads);
  const int64_t threads = wanted > 1 ? std::min<int64_t>(wanted, thread_count()) : 1;
  if (threads > 1) {
    pool->run(job, static_cast<int>(threads) - 1);
  } else {
    job.drain();
  }
  if (job.error) std::rethrow_exception(job.error);
}

// 0 follows the process's CPU affinity, up to the quota.
extern "C" __attribute__((visibility("default"))) void SetThreadCount(int threads) {
  chosen_threads = std::max(threads, 0);
}
// In CPUs. 0 is no limit.
extern "C" __attribute__((visibility("default"))) void SetCpuQuota(int cpus) {
  cpu_quota = cpus > 0 ? cpus : INT_MAX;
}
extern "C" __attribute__((visibility("default"))) int ThreadCount() { return thread_count(); }

}  // namespace msf::cpu
