// The parts of CANN's runtime that MindSpore cannot do without. Device memory is host memory, and
// work on a stream is done at once. A function lists its parameters up to the last that it uses.
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr size_t kMemory = size_t{32} << 30;

std::mutex log_mutex;
std::string log_text;

void* new_handle() {
  static std::atomic<uintptr_t> last{0};
  return reinterpret_cast<void*>(last += 64);
}

int give_handle(void** handle) {
  *handle = new_handle();
  return 0;
}

int reserve(void** memory, size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  return *memory == MAP_FAILED;
}

}  // namespace

struct Tensor {
  std::vector<int64_t> shape, strides;
  int64_t offset;
  int dtype;
  char* memory;

  int64_t count() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }

  int item_size() const {
    enum { kFloat16 = 1, kInt8, kUInt8 = 4, kInt16 = 6, kInt64 = 9, kBool = 12, kBFloat16 = 27 };
    if (dtype == kInt8 || dtype == kUInt8 || dtype == kBool) return 1;
    if (dtype == kFloat16 || dtype == kInt16 || dtype == kBFloat16) return 2;
    return dtype == kInt64 ? 8 : 4;
  }

  char* at(int64_t index) const {
    int64_t place = offset;
    for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
      place += index % shape[axis] * strides[axis];
    }
    return memory + place * item_size();
  }
};

struct Buffer {
  void* memory;
  size_t bytes;
};

struct Copy {
  Tensor *to, *from;
};

// Of the graph engine, what the plugin uses as it starts, and to describe an op that aclnn lacks.
namespace ge {

struct StatusFactory {
  static StatusFactory* Instance();
  std::map<uint32_t, std::string> descriptions;
};

StatusFactory* StatusFactory::Instance() {
  static StatusFactory factory;
  return &factory;
}

struct AscendString {
  AscendString(const char*);
  std::shared_ptr<std::string> text;
};

AscendString::AscendString(const char*) {}

struct Operator {
  virtual ~Operator() = default;
  std::shared_ptr<void> implementation;
};

struct OperatorFactory {
  static bool IsExistOp(const char*);
  static Operator CreateOperator(const char*, const char*);
};

bool OperatorFactory::IsExistOp(const char*) { return true; }
Operator OperatorFactory::CreateOperator(const char*, const char*) { return {}; }

}  // namespace ge

extern "C" {

int Log(const char* event) {
  const std::lock_guard lock(log_mutex);
  (log_text += event) += ' ';
  return 0;
}

// The events since the last call, each followed by a space.
const char* TakeLog() {
  static std::string taken;
  const std::lock_guard lock(log_mutex);
  taken = std::exchange(log_text, {});
  return taken.c_str();
}

const char* aclrtGetSocName() { return "Ascend910B1"; }
int aclrtGetDeviceCount(uint32_t* count) {
  *count = 1;
  return 0;
}
int aclrtGetDevice(int32_t* device) {
  *device = 0;
  return 0;
}
int aclrtCreateContext(void** context) { return give_handle(context); }
int aclrtGetCurrentContext(void** context) {
  *context = &log_text;
  return 0;
}
int aclrtCreateStream(void** stream) { return give_handle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return give_handle(stream); }
int aclrtCreateEventWithFlag(void** event) { return give_handle(event); }
int aclrtCreateEventExWithFlag(void** event) { return give_handle(event); }
int aclrtQueryEventStatus(void*, int* is_complete) {
  *is_complete = 1;
  return 0;
}
void* aclrtAllocatorCreateDesc() { return new_handle(); }

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *free = *total = kMemory;
  return 0;
}
int aclrtMalloc(void** memory, size_t bytes) { return reserve(memory, bytes); }
int aclrtMallocAlign32(void** memory, size_t bytes) { return reserve(memory, bytes); }
int aclrtMallocHost(void** memory, size_t bytes) { return reserve(memory, bytes); }
int aclrtReserveMemAddress(void** memory, size_t bytes) { return reserve(memory, bytes); }
int aclrtMallocPhysical(void** handle) { return give_handle(handle); }

int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, int kind) {
  static const char* const kKinds[] = {"host_copy", "upload", "download", "device_copy"};
  std::memmove(to, from, bytes);
  return Log(kKinds[kind]);
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  Log("wait");
  return aclrtMemcpyAsync(to, room, from, bytes, kind);
}

int aclrtMemset(void* to, size_t, int value, size_t bytes) {
  std::memset(to, value, bytes);
  return 0;
}
int aclrtMemsetAsync(void* to, size_t room, int value, size_t bytes) {
  return aclrtMemset(to, room, value, bytes);
}

int aclrtSynchronizeStream() { return Log("wait"); }
int aclrtSynchronizeStreamWithTimeout() { return Log("wait"); }
int aclrtSynchronizeDeviceWithTimeout() { return Log("wait"); }
int aclrtSynchronizeEvent() { return Log("wait"); }

int aclrtLaunchCallback(void (*callback)(void*), void* data) {
  callback(data);
  return 0;
}

// A thread of MindSpore's calls it in a loop.
int aclrtProcessReport() {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return 0;
}

// For an op that aclnn lacks. Only TensorMove works, with which a graph sets aside a Parameter
// that it both reads and writes.
int aclopCompileAndExecute(const char* op, int, void*, Buffer** in, int, void*, Buffer** out) {
  if (std::string(op) == "TensorMove") std::memmove(out[0]->memory, in[0]->memory, in[0]->bytes);
  return Log(op);
}

void* aclCreateTensorDesc() { return new_handle(); }
Buffer* aclCreateDataBuffer(void* memory, size_t bytes) { return new Buffer{memory, bytes}; }
void* aclopCreateAttr() { return new_handle(); }
void* aclCreateScalar() { return new_handle(); }
void* aclCreateIntArray() { return new_handle(); }
void* aclCreateTensorList() { return new_handle(); }

Tensor* aclCreateTensor(const int64_t* shape, size_t rank, int dtype, const int64_t* strides,
                        int64_t offset, int, const int64_t*, size_t, char* memory) {
  return new Tensor{{shape, shape + rank}, {strides, strides + rank}, offset, dtype, memory};
}

// The one aclnn op that works, between tensors of one shape and dtype. Reading a view needs it.
int aclnnInplaceCopyGetWorkspaceSize(Tensor* to, Tensor* from, size_t*, Copy** executor) {
  *executor = new Copy{to, from};
  return 0;
}

int aclnnInplaceCopy(void*, size_t, const Copy* copy) {
  const Tensor &to = *copy->to, &from = *copy->from;
  if (to.dtype == from.dtype && to.shape == from.shape) {
    for (int64_t i = 0; i < to.count(); ++i) std::memmove(to.at(i), from.at(i), to.item_size());
  }
  return Log("aclnnInplaceCopy");
}

}  // extern "C"
