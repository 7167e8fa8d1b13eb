#include "noria/model/memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace noria::model {
namespace {

// The number after the key, in a file of such lines. Zero if there is none.
double figure(const char* path, const std::string& key) {
  std::ifstream file(path);
  double value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) break;
  }
  return value;
}

Memory host_memory() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  Memory memory{1024 * static_cast<double>(usage.ru_maxrss), 1024 * figure("/proc/meminfo", "MemAvailable:"),
                1024 * figure("/proc/meminfo", "MemTotal:")};
  // Without a limit the file is absent or says "max".
  if (double limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    memory.total = std::min(memory.total, limit);
    memory.free = std::min(memory.free, limit - figure("/sys/fs/cgroup/memory.stat", "anon"));
  }
  return memory;
}

}  // namespace

Memory memory_of(c10::Device device) {
  if (device.is_cpu()) return host_memory();
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const auto [free, total] = allocator.getMemoryInfo(device.index());
  const auto stats = allocator.getDeviceStats(device.index());
  const auto& held = stats.allocated_bytes.front();
  const auto cached = static_cast<double>(stats.reserved_bytes.front().current - held.current);
  return {static_cast<double>(held.peak), static_cast<double>(free) + cached, static_cast<double>(total)};
}

}  // namespace noria::model
