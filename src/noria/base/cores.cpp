#include "noria/base/cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>

namespace noria {
namespace {

// Without a limit the quota's file is absent, or says "max" or -1.
std::optional<double> quota_in(const std::filesystem::path& group) {
  double quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

// Kubernetes also counts in thousandths, as in 1500m.
std::optional<double> cores_in_variable() {
  const char* const text = std::getenv("CPU_CORES");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream words(text == nullptr ? "" : text);
  double count = 0;
  std::string unit;
  words >> count >> unit;
  return count > 0 ? std::optional(unit == "m" ? count / 1000 : count) : std::nullopt;
}

}  // namespace

std::optional<double> cgroup_cores(const std::filesystem::path& root) {
  std::optional<double> least;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    // A job's limit is often on a cgroup above its own. A container sees its own at the top, whatever the path says.
    for (std::filesystem::path group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      if (const std::optional<double> quota = quota_in(mount / group)) least = std::min(*quota, least.value_or(*quota));
      if (group.empty()) break;
    }
  }
  return least;
}

std::size_t available_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof allowed, &allowed);
  double cores = CPU_COUNT(&allowed);
  for (const std::optional<double> limit : {cgroup_cores("/"), cores_in_variable()})
    cores = std::min(cores, limit.value_or(cores));
  return static_cast<std::size_t>(std::max(1.0, std::round(cores)));
}

}  // namespace noria
