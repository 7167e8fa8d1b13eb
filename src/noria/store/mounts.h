#pragma once

#include <filesystem>

#include "noria/base/time.h"

namespace noria::store {

// How long a file that one machine has written under this folder can stay unseen by another. It is 0 except on
// hf-mount, or where NORIA_MOUNT_LAG_S gives it. Throws BadInput if that is not a number of seconds.
Seconds mount_lag(const std::filesystem::path& folder, const std::filesystem::path& table = "/proc/self/mountinfo");

}  // namespace noria::store
