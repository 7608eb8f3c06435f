// A stack of its own to run on. swapcontext() would make a system call at every switch.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>

#include <cstddef>

// Pushes the callee-saved registers, stores the stack pointer, and pops those of another stack.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** save, void* resume);

#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(.pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 1;
asm(R"(.pushsection .text
switch_stacks:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
  ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  ret
.popsection)");
#endif

#ifdef FIBERS_UNDER_TSAN
#define IF_TSAN(...) __VA_ARGS__
#else
#define IF_TSAN(...)
#endif
#ifdef __SANITIZE_ADDRESS__
#define IF_ASAN(...) __VA_ARGS__
#else
#define IF_ASAN(...)
#endif

namespace emulator {

class Fiber {
 public:
  // `entry` must call began() first, and never return.
  Fiber(void (*entry)(), int index) {
    stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack_, 4096, PROT_NONE);
    // Staggered, or the tops of all the stacks would compete for one set of the cache.
    void** frame = static_cast<void**>(stack_) + kStackBytes / 8 - kFrameWords - index % 64 * 40;
    frame[kReturnWord] = reinterpret_cast<void*>(entry);
    own_ = frame;
    IF_TSAN(tsan_own_ = __tsan_create_fiber(0));
  }
  Fiber(const Fiber&) = delete;
  ~Fiber() {
    IF_TSAN(__tsan_destroy_fiber(tsan_own_));
    ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);
    munmap(stack_, kStackBytes);
  }

  // A switch orders nothing for ThreadSanitizer: only the kernel's barriers do.
  // It takes the work of a fiber that is not watched for the caller's own.
  void resume([[maybe_unused]] bool is_watched = true) {
    IF_TSAN(tsan_caller_ = __tsan_get_current_fiber());
    IF_TSAN(if (is_watched) __tsan_switch_to_fiber(tsan_own_, __tsan_switch_to_fiber_no_sync));
    IF_ASAN(void* frames; __sanitizer_start_switch_fiber(&frames, stack_, kStackBytes));
    switch_stacks(&caller_, own_);
    IF_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
  }

  void yield() {
    IF_TSAN(__tsan_switch_to_fiber(tsan_caller_, __tsan_switch_to_fiber_no_sync));
    IF_ASAN(__sanitizer_start_switch_fiber(&frames_, caller_stack_, caller_bytes_));
    switch_stacks(&own_, caller_);
    began();
  }

  void began() {
    IF_ASAN(__sanitizer_finish_switch_fiber(frames_, &caller_stack_, &caller_bytes_));
  }

 private:
  static constexpr size_t kStackBytes = 256 * 1024;
  void *stack_, *own_, *caller_;
  IF_TSAN(void* tsan_own_, *tsan_caller_;)
  IF_ASAN(void* frames_ = nullptr; const void* caller_stack_; size_t caller_bytes_;)
};

}  // namespace emulator
