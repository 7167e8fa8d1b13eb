#include "noria/store/directory_bucket.h"

#include <unistd.h>

#include <algorithm>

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

}  // namespace

DirectoryBucket::DirectoryBucket(const fs::path& root) : root_(fs::absolute(root)) {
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
  // Empty folders go too, except those at the top, which a concurrent put may be about to use.
  fs::path folder = fs::path(key).parent_path();
  while (folder.has_parent_path() && rmdir((root_ / folder).c_str()) == 0) folder = folder.parent_path();
}

}  // namespace noria
