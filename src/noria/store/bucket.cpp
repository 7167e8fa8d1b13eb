#include "noria/store/bucket.h"

#include "noria/base/error.h"
#include "noria/store/directory_bucket.h"
#include "noria/store/s3_bucket.h"

namespace noria {

void Bucket::get_range(const std::string& key, std::uint64_t offset, std::uint64_t size, const ByteSink& sink) {
  get(key, [&](Bytes piece) {
    const std::size_t skipped = std::min(offset, piece.size());
    const Bytes wanted = slice(piece, skipped, size);
    offset -= skipped;
    size -= wanted.size();
    sink(wanted);
  });
}

std::vector<std::string> Bucket::list_after(const std::string& folder, const std::string& key) {
  std::vector<std::string> keys = list(folder);
  keys.erase(keys.begin(), std::ranges::upper_bound(keys, key));
  return keys;
}

std::shared_ptr<Bucket> stoppable(const std::shared_ptr<Bucket>& bucket, const std::stop_token& stop) {
  std::shared_ptr<Bucket> view = bucket->stopped_by(stop);
  if (!view) return bucket;
  // A view may rely on its bucket.
  const auto both = std::make_shared<std::pair<std::shared_ptr<Bucket>, std::shared_ptr<Bucket>>>(bucket, view);
  return {both, view.get()};
}

bool is_valid_key(std::string_view key) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
  const std::string framed = fmt::format("/{}/", key);
  return key.find_first_not_of(kAllowed) == std::string::npos && framed.find("//") == std::string::npos &&
         framed.find("/.") == std::string::npos;
}

std::shared_ptr<Bucket> open_bucket(const std::string& url) {
  std::string path = url;
  if (const std::size_t end = url.find("://"); end != std::string::npos) {
    // Only the scheme is quoted: the rest may hold credentials.
    const std::string scheme = url.substr(0, end);
    if (scheme == "s3" || scheme == "hf") return store::open_s3_bucket(store::s3_settings(url));
    if (scheme != "file") throw BadInput("{}:// buckets are not supported; give a folder, s3:// or hf://", scheme);
    path = url.substr(end + 3);
  }
  if (path.empty()) throw BadInput("the bucket's path is empty");
  return std::make_shared<DirectoryBucket>(path);
}

}  // namespace noria
