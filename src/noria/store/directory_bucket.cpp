#include "noria/store/directory_bucket.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "noria/base/error.h"
#include "noria/base/files.h"

namespace noria {
namespace {

namespace fs = std::filesystem;

void collect_keys(const fs::path& folder, const std::string& prefix, std::vector<std::string>& keys) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.')) continue;  // An upload in progress.
    std::string key = fmt::format("{}/{}", prefix, name);
    if (std::error_code gone; entry->is_directory(gone)) {
      collect_keys(entry->path(), key, keys);
    } else {
      keys.push_back(std::move(key));
    }
  }
  // A folder is missing before its first object, and may be pruned while it is listed.
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error("cannot list {}: {}", folder.string(), error.message());
  }
}

// The folder itself, or the one in which it would be made.
fs::path nearest_existing(fs::path folder) {
  for (std::error_code error; !fs::exists(folder, error) && folder.has_relative_path();) folder = folder.parent_path();
  return folder;
}

bool is_on_network(const fs::path& folder) {
  constexpr long kLustre = 0x0bd00bd0;
  constexpr long kGpfs = 0x47504653;
  constexpr std::array<long, 7> kKinds = {
      FUSE_SUPER_MAGIC, NFS_SUPER_MAGIC, CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC, CEPH_SUPER_MAGIC, kLustre, kGpfs};
  struct statfs system{};
  return statfs(nearest_existing(folder).c_str(), &system) == 0 && std::ranges::count(kKinds, system.f_type) > 0;
}

}  // namespace

DirectoryBucket::DirectoryBucket(const fs::path& root) : root_(fs::absolute(root)), is_mount_(is_on_network(root_)) {
  if (fs::exists(root_) && !fs::is_directory(root_)) throw BadInput("the bucket {} is not a folder", root_.string());
}

fs::path DirectoryBucket::path_of(const std::string& key) const {
  if (!is_valid_key(key)) throw BadInput("'{}' is not a valid key in a bucket", key);
  return root_ / key;
}

bool DirectoryBucket::put(const std::string& key, const ByteSource& content) {
  return create_file(path_of(key), content);
}

// Reads rather than maps, since a file on a mount can shrink, which would kill the process.
void DirectoryBucket::get(const std::string& key, const ByteSink& sink) { read_file(path_of(key), sink); }

void DirectoryBucket::get_range(const std::string& key, std::uint64_t offset, std::uint64_t size,
                                const ByteSink& sink) {
  read_file(path_of(key), sink, offset, size);
}

std::vector<std::string> DirectoryBucket::list(const std::string& folder) {
  std::vector<std::string> keys;
  collect_keys(path_of(folder), folder, keys);
  std::ranges::sort(keys);
  return keys;
}

void DirectoryBucket::remove(const std::string& key) {
  const fs::path path = path_of(key);
  std::error_code error;
  fs::remove(path, error);
  if (error) throw Error("cannot remove {}: {}", path.string(), error.message());
  remove_empty_folders(fs::path(key).parent_path());
}

void DirectoryBucket::check_writable() {
  const fs::path folder = nearest_existing(root_);
  if (!fs::is_directory(folder)) throw BadInput("the bucket {} cannot be made: {} is a file", url(), folder.string());
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    throw BadInput("the bucket {} is read-only ({})", url(), std::generic_category().message(errno));
  }
}

void DirectoryBucket::discard_unfinished(const std::string& folder) {
  std::vector<fs::path> unfinished;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(path_of(folder), error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& path = entry->path();
    if (path.filename().string().starts_with('.') && path.extension() == ".partial") unfinished.push_back(path);
  }
  for (const fs::path& path : unfinished) {
    fs::remove(path, error);
    remove_empty_folders(path.lexically_relative(root_).parent_path());
  }
}

// All but those at the top, which a concurrent put may be about to use.
void DirectoryBucket::remove_empty_folders(fs::path folder) const {
  while (folder.has_parent_path() && rmdir((root_ / folder).c_str()) == 0) folder = folder.parent_path();
}

}  // namespace noria
