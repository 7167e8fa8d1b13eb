#include "noria/base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "noria/base/error.h"
#include "noria/base/random_id.h"

namespace noria {
namespace {

namespace fs = std::filesystem;

struct Closer {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, Closer>;

std::string last_error() { return std::generic_category().message(errno); }

// Content that is on the disk under a hidden name, and is removed unless it is moved to its place.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& path) : path_(path), partial_(partial_path(path)) {}
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() { static_cast<void>(std::remove(partial_.c_str())); }

  void write(const ByteSource& content) const {
    File file = open();
    content([&](Bytes piece) {
      check(piece.empty() || std::fwrite(piece.data(), 1, piece.size(), file.get()) == piece.size());
    });
    // A mount may upload, and so fail, only when the file is closed.
    check(std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0 && std::fclose(file.release()) == 0);
  }

  void replace() const { check(std::rename(partial_.c_str(), path_.c_str()) == 0); }

  bool create() const {
    if (renameat2(AT_FDCWD, partial_.c_str(), AT_FDCWD, path_.c_str(), RENAME_NOREPLACE) == 0) return true;
    // NFS lacks that flag but has links. Some FUSE mounts have neither, and so no atomic way.
    if (errno != EEXIST && link(partial_.c_str(), path_.c_str()) == 0) return true;
    if (errno == EEXIST || fs::exists(path_)) return false;
    replace();
    return true;
  }

 private:
  // Until the file is in it, its folder may be empty, and so be removed by a process that tidies up.
  File open() const {
    constexpr int kAttempts = 10'000;
    for (int attempt = 1;; ++attempt) {
      std::error_code error;
      fs::create_directories(partial_.parent_path(), error);
      if (!error) {
        if (File file{std::fopen(partial_.c_str(), "wbe")}) return file;
        error.assign(errno, std::generic_category());
      }
      const bool may_have_raced = error == std::errc::no_such_file_or_directory || error == std::errc::file_exists;
      if (!may_have_raced || attempt == kAttempts) throw Error("cannot write {}: {}", path_.string(), error.message());
    }
  }

  void check(bool succeeded) const {
    if (!succeeded) throw Error("cannot write {}: {}", path_.string(), last_error());
  }

  fs::path path_;
  fs::path partial_;
};

}  // namespace

void read_file(const fs::path& path, const ByteSink& sink, std::size_t offset, std::size_t size) {
  const File file(fs::is_regular_file(path) ? std::fopen(path.c_str(), "rbe") : nullptr);
  if (!file && !fs::is_regular_file(path)) throw NotFound("there is no file {}", path.string());
  std::array<std::byte, 1 << 16> piece;
  const bool is_open = file && fseeko(file.get(), static_cast<off_t>(offset), SEEK_SET) == 0;
  while (is_open && size > 0 && !std::feof(file.get()) && !std::ferror(file.get())) {
    const std::size_t count = std::fread(piece.data(), 1, std::min(size, piece.size()), file.get());
    size -= count;
    sink(Bytes(piece).first(count));
  }
  if (!is_open || std::ferror(file.get())) throw Error("cannot read {}: {}", path.string(), last_error());
}

std::string read_file(const fs::path& path) {
  std::string content;
  read_file(path, [&](Bytes piece) { content += text_of(piece); });
  return content;
}

void write_file(const fs::path& path, const ByteSource& content) {
  const PartialFile file(path);
  file.write(content);
  file.replace();
}

void write_file(const fs::path& path, std::string_view content) { write_file(path, source_of(bytes_of(content))); }

bool create_file(const fs::path& path, const ByteSource& content) {
  const PartialFile file(path);
  file.write(content);
  return file.create();
}

fs::path partial_path(const fs::path& path) {
  // Random, because machines that share a mount do not have distinct process ids.
  return fs::absolute(path).parent_path() / fmt::format(".{}.{}.partial", path.filename().string(), random_id());
}

}  // namespace noria
