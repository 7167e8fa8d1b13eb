#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace noria {

// The cores' worth of time that the cgroups of this process allow, by the folders proc and sys under this root.
std::optional<double> cgroup_cores(const std::filesystem::path& root);

// The cores that this process may run on, within the quota of its cgroups and the variable CPU_CORES, which Hugging
// Face Jobs set. A container sees all of its host's cores, and is throttled if it uses more than its quota.
std::size_t available_cores();

}  // namespace noria
