#include "cpu/writable.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

// Sends the first byte at each address through a pipe and back to where it was. The system reports
// a write that it cannot make, and one call does a thousand addresses.
bool msf::cpu::are_writable(const std::vector<void*>& addresses) {
  int ends[2];
  if (addresses.empty()) return true;
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
    return true;  // A lack of files must not stop a step.
  bool is_writable = true;
  iovec bytes[UIO_MAXIOV];
  for (size_t first = 0; is_writable && first < addresses.size(); first += UIO_MAXIOV) {
    const int count = std::min<size_t>(UIO_MAXIOV, addresses.size() - first);
    for (int i = 0; i < count; ++i) bytes[i] = {addresses[first + i], 1};
    is_writable = writev(ends[1], bytes, count) != count || readv(ends[0], bytes, count) == count;
  }
  close(ends[0]);
  close(ends[1]);
  return is_writable;
}
