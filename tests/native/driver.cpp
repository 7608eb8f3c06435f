// Runs the entry points of a kernel library outside Python, where sanitizers and qemu can:
// `driver <library> [threads]`. tests/native/driver.py sends calls on stdin, and gets on stdout the
// status and every argument as the kernel left it.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "ascend/context.h"
#include "core/aot.h"

namespace {

// Bytes that touch a page without access, at their start or at their end.
class Guarded {
 public:
  Guarded(const std::string& bytes, bool at_end)
      : size_(bytes.size()), span_((size_ + kPage - 1) / kPage * kPage) {
    pages_ = static_cast<char*>(
        mmap(nullptr, span_ + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(pages_ + kPage, span_, PROT_READ | PROT_WRITE);
    data_ = pages_ + kPage + (at_end ? span_ - size_ : 0);
    ASAN_POISON_MEMORY_REGION(pages_ + kPage, span_);
    ASAN_UNPOISON_MEMORY_REGION(data_, size_);
    std::memcpy(data_, bytes.data(), size_);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    ASAN_UNPOISON_MEMORY_REGION(pages_ + kPage, span_);
    munmap(pages_, span_ + 2 * kPage);
  }

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  static inline const size_t kPage = sysconf(_SC_PAGESIZE);
  size_t size_, span_;
  char *pages_, *data_;
};

int64_t read_number() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
  return number;
}

std::string read_bytes() {
  std::string bytes(read_number(), 0);
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(1);
  return bytes;
}

enum Request { kWorkspace, kRunGuardingStarts, kRunGuardingEnds };

void serve(void* library) {
  const int64_t request = read_number();
  void* function = dlsym(library, read_bytes().c_str());
  std::deque<std::string> names;
  std::deque<std::vector<int64_t>> dims;
  std::deque<Guarded> memory;
  std::vector<void*> params;
  std::vector<int> ranks;
  std::vector<int64_t*> shapes;
  std::vector<const char*> dtypes;
  for (int64_t left = read_number(); left > 0; --left) {
    dtypes.push_back(names.emplace_back(read_bytes()).c_str());
    ranks.push_back(read_number());
    for (int64_t& dim : dims.emplace_back(ranks.back())) dim = read_number();
    shapes.push_back(dims.back().data());
    memory.emplace_back(read_bytes(), request == kRunGuardingEnds);
    params.push_back(names.back() == "none" ? nullptr : memory.back().data());
  }
  // The other backends ignore their stream when they run here.
  static std::vector<char> exchange(msf::ascend::Context::kExchangeSize, '\xff');
  msf::ascend::Context context{nullptr, exchange.data()};
  const int64_t result =
      request == kWorkspace
          ? reinterpret_cast<int64_t (*)(int*, int64_t**)>(function)(ranks.data(), shapes.data())
          : reinterpret_cast<msf::AotEntry*>(function)(params.size(), params.data(), ranks.data(),
                                                       shapes.data(), dtypes.data(), &context,
                                                       nullptr);
  std::fwrite(&result, sizeof result, 1, stdout);
  for (const Guarded& tensor : memory) std::fwrite(tensor.data(), 1, tensor.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  if (argc > 2)
    reinterpret_cast<void (*)(int)>(dlsym(library, "SetThreadCount"))(std::atoi(argv[2]));
  for (;;) serve(library);
}
