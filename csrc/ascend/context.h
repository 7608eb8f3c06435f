// What the Ascend library takes in the place of a bare stream.
#pragma once

#include "ascend/attention_arguments.h"

namespace msf::ascend {

constexpr int kMostCubeCores = 24;

struct Context {
  static constexpr int64_t kExchangeSize = kMostCubeCores * kExchangeBytes;

  void* stream;
  void* exchange;  // Device memory for attention, needed only until its kernels have run.
};

}  // namespace msf::ascend
