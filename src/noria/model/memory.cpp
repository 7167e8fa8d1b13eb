#include "noria/model/memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace noria::model {
namespace {

// The number after the key, in a file of such lines. Zero if there is none.
double figure(const std::filesystem::path& path, const std::string& key) {
  std::ifstream file(path);
  double value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) break;
  }
  return value;
}

// A job's limit is often on a cgroup above its own. A container sees its own at the top, whatever the path says.
void apply_limits(Memory& memory, const std::filesystem::path& mount, std::filesystem::path group,
                  const char* limit_file, const char* used_key) {
  for (;; group = group.parent_path()) {
    // Without a limit the file is absent, says "max" or holds a huge number.
    if (double limit = 0; std::ifstream(mount / group / limit_file) >> limit) {
      memory.total = std::min(memory.total, limit);
      memory.free = std::min(memory.free, limit - figure(mount / group / "memory.stat", used_key));
    }
    if (group.empty()) return;
  }
}

}  // namespace

Memory host_memory(const std::filesystem::path& root) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  Memory memory{1024 * static_cast<double>(usage.ru_maxrss), 1024 * figure(root / "proc/meminfo", "MemAvailable:"),
                1024 * figure(root / "proc/meminfo", "MemTotal:")};
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    const std::filesystem::path group = std::filesystem::path(path).relative_path();
    if (controllers.empty()) apply_limits(memory, root / "sys/fs/cgroup", group, "memory.max", "anon");
    if (controllers == "memory") {
      apply_limits(memory, root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "total_rss");
    }
  }
  return memory;
}

Memory memory_of(c10::Device device) {
  if (device.is_cpu()) return host_memory("/");
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const auto [free, total] = allocator.getMemoryInfo(device.index());
  const auto stats = allocator.getDeviceStats(device.index());
  const auto& held = stats.allocated_bytes.front();
  const auto cached = static_cast<double>(stats.reserved_bytes.front().current - held.current);
  return {static_cast<double>(held.peak), static_cast<double>(free) + cached, static_cast<double>(total)};
}

}  // namespace noria::model
