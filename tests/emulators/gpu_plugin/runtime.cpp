// The part of CUDA 11's runtime that MindSpore's GPU plugin needs to be real. Device memory is the
// host's, and all work is done at once, so a wait is only counted.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2;
constexpr size_t kMemoryBytes = size_t{8} << 30;

// As `Traffic` in device.py.
enum Counter { kUploads, kDownloads, kDeviceCopies, kWaits, kStockKernels, kCounters };
std::atomic<int64_t> counters[kCounters];

enum CopyKind { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };

// The start of cudaDeviceProp.
struct Properties {
  char name[256], uuid[16], luid[8];
  unsigned luid_node_mask;
  size_t global_memory, shared_memory_per_block;
  int registers_per_block, warp_size;
  size_t memory_pitch;
  int threads_per_block, block_limits[3], grid_limits[3], clock_rate;
  size_t constant_memory;
  int major, minor;
  size_t texture_alignment, texture_pitch_alignment;
  int overlaps_copies, multiprocessors;
};

std::mutex mappings_lock;
auto& mappings = *new std::map<void*, size_t>;  // MindSpore frees memory after static destructors.

int capability() { return std::atoi(std::getenv("EMULATED_CAPABILITY")); }

int allocate(void** address, size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (*address == MAP_FAILED) return kOutOfMemory;
  const std::lock_guard lock(mappings_lock);
  mappings[*address] = bytes;
  return kSuccess;
}

int release(void* address) {
  const std::lock_guard lock(mappings_lock);
  if (const auto found = mappings.extract(address)) munmap(address, found.mapped());
  return kSuccess;
}

int make_handle(void** handle) {
  static std::atomic<uintptr_t> last;
  *handle = reinterpret_cast<void*>(last += 64);
  return kSuccess;
}

int count(Counter counter) {
  ++counters[counter];
  return kSuccess;
}

}  // namespace

extern "C" {

void ReadCounters(int64_t* values) { std::copy_n(counters, kCounters, values); }
int CountStockKernel() { return count(kStockKernels); }

int cudaGetDeviceCount(int* devices) {
  *devices = 1;
  return kSuccess;
}

int cudaGetDeviceProperties(Properties* card, int) {
  *card = {};
  std::strcpy(card->name, "Emulated GPU");
  card->global_memory = kMemoryBytes;
  card->shared_memory_per_block = 48 * 1024;
  card->warp_size = 32;
  card->threads_per_block = 1024;
  std::fill_n(card->block_limits, 3, 1024);
  std::fill_n(card->grid_limits, 3, 65535);
  card->major = capability() / 10, card->minor = capability() % 10;
  card->multiprocessors = 108;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMajor = 75, kMinor = 76;
  *value = attribute == kMajor ? capability() / 10 : attribute == kMinor ? capability() % 10 : 0;
  return kSuccess;
}

int nvrtcVersion(int* major, int* minor) {
  *major = 11, *minor = 6;
  return kSuccess;
}

const char* cudaGetErrorName(int) { return "cudaErrorEmulated"; }
const char* cudaGetErrorString(int) { return "an error of the emulated runtime"; }

int cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kMemoryBytes;
  return kSuccess;
}

int cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes); }
int cudaHostAlloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes); }
int cudaFree(void* address) { return release(address); }
int cudaFreeHost(void* address) { return release(address); }

int cudaMemcpyAsync(void* target, const void* source, size_t bytes, CopyKind kind, void*) {
  std::memmove(target, source, bytes);
  if (kind == kHostToHost) return kSuccess;
  return count(kind == kHostToDevice   ? kUploads
               : kind == kDeviceToHost ? kDownloads
                                       : kDeviceCopies);
}

int cudaMemcpy(void* target, const void* source, size_t bytes, CopyKind kind) {
  count(kWaits);
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

int cudaMemset(void* target, int byte, size_t bytes) {
  std::memset(target, byte, bytes);
  return kSuccess;
}

int cudaMemsetAsync(void* target, int byte, size_t bytes, void*) {
  return cudaMemset(target, byte, bytes);
}

int cudaStreamCreate(void** stream) { return make_handle(stream); }
int cudaStreamCreateWithFlags(void** stream, unsigned) { return make_handle(stream); }
int cudaStreamCreateWithPriority(void** stream, unsigned, int) { return make_handle(stream); }
int cudaEventCreate(void** event) { return make_handle(event); }
int cudaEventCreateWithFlags(void** event, unsigned) { return make_handle(event); }
int cudnnCreate(void** handle) { return make_handle(handle); }
int cublasCreate_v2(void** handle) { return make_handle(handle); }
int cusolverDnCreate(void** handle) { return make_handle(handle); }
int cusparseCreate(void** handle) { return make_handle(handle); }

int cudaDeviceSynchronize() { return count(kWaits); }
int cudaStreamSynchronize(void*) { return count(kWaits); }
int cudaEventSynchronize(void*) { return count(kWaits); }
int cuStreamSynchronize(void*) { return count(kWaits); }

// Left unset, these sizes would be whatever the stack held, and MindSpore allocates them.
static int some_bytes(size_t* bytes) { return *bytes = 1 << 20, 0; }
int cudnnGetTensorSizeInBytes(void*, size_t* bytes) { return some_bytes(bytes); }
int cudnnGetFilterSizeInBytes(void*, size_t* bytes) { return some_bytes(bytes); }
int cudnnGetReductionIndicesSize(void*, void*, void*, void*, size_t* bytes) {
  return some_bytes(bytes);
}
int cudnnGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* bytes) {
  return some_bytes(bytes);
}

}  // extern "C"
