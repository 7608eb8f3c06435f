// How a backend offers a kernel. An op for which it exports no entry point takes the fallback.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "core/aot.h"
#include "core/arguments.h"
#include "core/run_log.h"

#define MSF_EXPORT extern "C" __attribute__((visibility("default")))

// MindSpore expects C-linkage functions that return a std::vector.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif

namespace msf {

// Without `params`, the tensors have no memory, and their sizes may be unknown.
Arguments parse_arguments(int count, void** params, int* ranks, int64_t** shapes,
                          const char** dtypes);

// Turns an exception into a Status, because none may cross into the caller.
int guarded(const char* kernel, const std::function<void()>& launch) noexcept;

inline int64_t last_numel(const Shape& shape) { return numel_of(shape); }
inline int64_t last_numel(const Shapes& shapes) { return numel_of(shapes.back()); }

using TypeIds = std::vector<int>;  // MindSpore's numbers for dtypes.

// The dtypes of an op on lists depend on their length, which MindSpore shows only to InferShape.
// It calls InferType right after that, so the count of outputs is noted in between.
Shape counted(Shape output);
Shapes counted(Shapes outputs);

// Applies what Python told DeclareOutputTypes(). Throws if it told nothing.
TypeIds output_types(const char* kernel, const TypeIds& inputs);

// MindSpore takes a vector only from an op that has several outputs.
inline int one_or_all(TypeIds types, const Shape&) { return types.front(); }
inline TypeIds one_or_all(TypeIds types, const Shapes&) { return types; }

}  // namespace msf

// Exports backend::run() of a problem under the problem's name. Use it outside any namespace.
#define MSF_ENTRY_POINT(Problem) MSF_ENTRY_POINT_AS(Problem, Problem, (args))

// <Name>            runs the kernel, for ops.Custom.
// <Name>InferShape  gives its output shapes, likewise.
// <Name>InferType   gives its output dtypes, where MindSpore cannot ask Python.
// <Name>Workspace   is the size of its last output, for callers that cannot take a std::vector.
// <Name>Launches    counts its runs, which lets a test prove that it did not get the fallback.
#define MSF_ENTRY_POINT_AS(Name, Problem, constructor_arguments)                                   \
  namespace msf::entry_points {                                                                    \
  static std::atomic<int64_t> launches_##Name{0};                                                  \
  MSF_EXPORT int Name(int count, void** params, int* ranks, int64_t** shapes, const char** dtypes, \
                      void* stream, void* attributes) {                                            \
    const LoggedRun logged(#Name, /*is_queued=*/attributes != nullptr);                            \
    return guarded(#Name, [&] {                                                                    \
      Arguments args = parse_arguments(count, params, ranks, shapes, dtypes);                      \
      const msf::Problem problem constructor_arguments;                                            \
      require(args.unread() == 0, "the call", "has too many arguments");                           \
      backend::run(problem, stream);                                                               \
      ++launches_##Name;                                                                           \
    });                                                                                            \
  }                                                                                                \
  MSF_EXPORT auto Name##InferShape(int* ranks, int64_t** shapes, void*) {                          \
    return counted(msf::Problem::output_shapes({ranks, shapes}));                                  \
  }                                                                                                \
  MSF_EXPORT auto Name##InferType(TypeIds inputs, void*) {                                         \
    using Outputs = decltype(Name##InferShape(nullptr, nullptr, nullptr));                         \
    return one_or_all(output_types(#Name, inputs), Outputs{});                                     \
  }                                                                                                \
  MSF_EXPORT int64_t Name##Workspace(int* ranks, int64_t** shapes) {                               \
    return last_numel(Name##InferShape(ranks, shapes, nullptr));                                   \
  }                                                                                                \
  MSF_EXPORT int64_t Name##Launches() { return launches_##Name; }                                  \
  }

// For an entry point that takes only some calls. <Name>Refusal says why it would not take one, or
// returns null. It gets the leading inputs, reads a `Kind` from them, and asks backend::refusal().
#define MSF_REFUSAL(Name, Kind)                                                 \
  MSF_EXPORT const char* Name##Refusal(int count, int* ranks, int64_t** shapes, \
                                       const char** dtypes) {                   \
    const char* reason = "its leading inputs cannot be read";                   \
    msf::guarded(#Name "Refusal", [&] {                                         \
      auto args = msf::parse_arguments(count, nullptr, ranks, shapes, dtypes);  \
      reason = msf::backend::refusal(msf::Kind(args));                          \
    });                                                                         \
    return reason;                                                              \
  }
