// Which kernels ran, and when, for profile(). MindSpore's profiler calls them all "Custom", and
// does not see direct calls.
#pragma once

#include <cstdint>

namespace msf {

// Notes its own lifetime, if a log is open. Otherwise it costs one load.
class LoggedRun {
 public:
  LoggedRun(const char* kernel, bool is_queued);
  LoggedRun(const LoggedRun&) = delete;
  ~LoggedRun();

 private:
  const char* kernel_;
  bool is_queued_;  // By MindSpore, whose profiler then has this run too.
  int64_t start_;   // 0 without a log.
};

}  // namespace msf
