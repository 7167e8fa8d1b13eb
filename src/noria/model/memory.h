#pragma once

#include <c10/core/Device.h>

#include <filesystem>

namespace noria::model {

// In bytes. For the CPU these are the host's, within the limits of the process's cgroups.
struct Memory {
  // The most that this process has held.
  double peak;
  double free;
  double total;
};

Memory memory_of(c10::Device device);

// The CPU's, by the folders proc and sys under this root.
Memory host_memory(const std::filesystem::path& root);

}  // namespace noria::model
