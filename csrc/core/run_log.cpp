#include "core/run_log.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>

#include "core/entry_point.h"

namespace msf {
namespace {

std::atomic<bool> is_open{false};
std::mutex lines_mutex;
std::string lines;

// The wall clock, as in MindSpore's profiler.
int64_t nanoseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

}  // namespace

LoggedRun::LoggedRun(const char* kernel, bool is_queued)
    : kernel_(kernel), is_queued_(is_queued), start_(is_open ? nanoseconds() : 0) {}

LoggedRun::~LoggedRun() {
  if (!start_) return;
  const std::string times = std::to_string(start_) + " " + std::to_string(nanoseconds());
  const std::lock_guard lock(lines_mutex);
  if (is_open)
    lines += std::string(kernel_) + (is_queued_ ? " queued " : " direct ") + times + "\n";
}

MSF_EXPORT void OpenRunLog() {
  const std::lock_guard lock(lines_mutex);
  lines.clear();
  is_open = true;
}

// A line for each run, valid until the log is opened again.
MSF_EXPORT const char* CloseRunLog() {
  const std::lock_guard lock(lines_mutex);
  is_open = false;
  return lines.c_str();
}

}  // namespace msf
