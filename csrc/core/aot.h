// The C interface between MindSpore's aot Custom op and a kernel library.
#pragma once

#include <cstdint>

namespace msf {

// `params` holds inputs, then outputs. Returns a Status.
using AotEntry = int(int count, void** params, int* ranks, int64_t** shapes, const char** dtypes,
                     void* stream, void* extra);

// Goes up when Python starts to rely on something that an older library lacks. Mirrored in
// _runtime/libraries.py.
constexpr int kInterface = 7;

// MindSpore reports only this number, so the library also prints the cause.
enum Status : int { kOk, kBadArgument, kOutOfMemory, kLaunchFailed };

}  // namespace msf
