#include "noria/store/mounts.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "noria/base/error.h"
#include "noria/base/numbers.h"

namespace noria::store {
namespace {

// It uploads within 30 s of a write, and keeps listings and misses for 30 s.
constexpr Seconds kHfMountLag{60};
constexpr std::size_t kMountPointField = 4;

// The table writes a space as \040.
std::string without_octal_escapes(std::string text) {
  for (std::size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 1)) {
    if (const auto code = parse_whole<unsigned char>(std::string_view(text).substr(at + 1, 3), 8))
      text.replace(at, 4, 1, static_cast<char>(*code));
  }
  return text;
}

bool is_on_hf_mount(const std::filesystem::path& folder, const std::filesystem::path& table) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(folder, error);
  std::size_t longest = 0;
  bool found = false;
  std::ifstream mounts(table);
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    // The type and the source follow the dash.
    const auto dash = std::ranges::find(fields, "-");
    if (fields.size() <= kMountPointField || fields.end() - dash < 3) continue;
    const std::filesystem::path point = without_octal_escapes(fields[kMountPointField]);
    if (point.native().size() < longest || std::ranges::mismatch(point, real).in1 != point.end()) continue;
    longest = point.native().size();
    found = dash[1] == "fuse.hf-mount" || dash[2] == "hf-mount";
  }
  return found;
}

}  // namespace

Seconds mount_lag(const std::filesystem::path& folder, const std::filesystem::path& table) {
  if (!folder.is_absolute()) return {};
  const char* const given = std::getenv("NORIA_MOUNT_LAG_S");  // NOLINT(concurrency-mt-unsafe)
  if (given == nullptr || *given == '\0') return is_on_hf_mount(folder, table) ? kHfMountLag : Seconds(0);
  if (const auto seconds = parse_whole<unsigned>(given)) return Seconds(*seconds);
  throw BadInput("NORIA_MOUNT_LAG_S must be a whole number of seconds, not {:?}", given);
}

}  // namespace noria::store
