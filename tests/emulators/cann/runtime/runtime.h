// What a stub does between its caller and the kernel.
#pragma once

#include <stdint.h>

// A test sets the first two, and reads the last.
struct StandInDevice {
  const char* chip;
  uint32_t launch_status;
  uint32_t last_blocks;
};

extern "C" __attribute__((visibility("default"))) StandInDevice stand_in_device;

namespace cann {

bool is_right_chip();

template <class Args>
uint32_t launch(uint32_t (*kernel)(uint32_t, void*, Args*), uint32_t blocks, Args args) {
  if (!is_right_chip()) return 0;  // CANN's stub reports success too.
  if (stand_in_device.launch_status) return stand_in_device.launch_status;
  stand_in_device.last_blocks = blocks;
  return kernel(blocks, nullptr, &args);
}

}  // namespace cann
