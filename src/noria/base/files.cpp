#include "noria/base/files.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "noria/base/error.h"

namespace noria {
namespace {

struct Closer {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, Closer>;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  if (!std::filesystem::is_regular_file(path)) throw NotFound("there is no file {}", path.string());
  const File file(std::fopen(path.c_str(), "rbe"));
  std::string content(std::filesystem::file_size(path), '\0');
  if (!file || std::fread(content.data(), 1, content.size(), file.get()) != content.size()) {
    throw Error("cannot read {}: {}", path.string(), last_error());
  }
  return content;
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  static std::atomic<unsigned> serial{0};
  const auto folder = std::filesystem::absolute(path).parent_path();
  std::filesystem::create_directories(folder);
  const auto partial = folder / fmt::format(".{}.{}-{}.partial", path.filename().string(), getpid(), serial++);
  const File file(std::fopen(partial.c_str(), "wbe"));
  if (!file || std::fwrite(content.data(), 1, content.size(), file.get()) != content.size() ||
      std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0 ||
      std::rename(partial.c_str(), path.c_str()) != 0) {
    const std::string cause = last_error();
    static_cast<void>(std::remove(partial.c_str()));
    throw Error("cannot write {}: {}", path.string(), cause);
  }
}

}  // namespace noria
