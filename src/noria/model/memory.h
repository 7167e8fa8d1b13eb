#pragma once

#include <c10/core/Device.h>

namespace noria::model {

// In bytes. For the CPU these are the host's, within a container's limit.
struct Memory {
  // The most that this process has held.
  double peak;
  double free;
  double total;
};

Memory memory_of(c10::Device device);

}  // namespace noria::model
