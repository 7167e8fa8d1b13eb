#include "noria/metrics/log.h"

#include <cerrno>
#include <cmath>
#include <nlohmann/json.hpp>
#include <system_error>

#include "noria/base/error.h"

namespace noria::metrics {
namespace {

bool ends_inside_a_line(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  char last = '\n';
  return file.seekg(-1, std::ios::end).get(last) && last != '\n';
}

[[noreturn]] void cannot_write(const std::filesystem::path& path) {
  throw Error("cannot write {}: {}", path.string(), std::generic_category().message(errno));
}

}  // namespace

Log::Log(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code reported_by_open;
  std::filesystem::create_directories(path_.parent_path(), reported_by_open);
  file_.open(path_, std::ios::app);
  if (!file_) cannot_write(path_);
  // A line cut by a crash must not swallow the next one.
  if (ends_inside_a_line(path_)) file_ << '\n';
}

void Log::append(std::int64_t step, const Record& record) {
  nlohmann::ordered_json line{{"step", step}};
  for (const auto& [name, value] : record) {
    if (std::isfinite(value) && name != "step") line[name] = value;
  }
  const std::string text = line.dump() + '\n';
  const std::lock_guard lock(mutex_);
  if (!(file_ << text << std::flush)) cannot_write(path_);
}

}  // namespace noria::metrics
