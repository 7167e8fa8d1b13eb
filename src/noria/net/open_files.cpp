#include "noria/net/open_files.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <iterator>

namespace noria::net {

std::size_t raise_open_file_limit() {
  // No more than there are ports, since some programs try to close every number when they start a child.
  constexpr rlim_t kOfUse = 1 << 16;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kOfUse));
  setrlimit(RLIMIT_NOFILE, &limit);
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min(limit.rlim_cur, kOfUse);
}

std::size_t free_descriptors() {
  const std::size_t limit = raise_open_file_limit();
  std::error_code counts_as_none;
  const std::size_t open = std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd", counts_as_none));
  return limit - std::min(open, limit);
}

}  // namespace noria::net
