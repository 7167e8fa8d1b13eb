#include "noria/sync/objects.h"

#include "noria/base/error.h"

namespace noria {

std::string url_of(const Bucket& bucket, const std::string& key) { return fmt::format("{}/{}", bucket.url(), key); }

std::string fetch_record(Bucket& bucket, const std::string& key) {
  constexpr std::size_t kMaxBytes = 1 << 20;
  std::string text;
  bucket.get(key, [&](Bytes piece) {
    if (text.size() + piece.size() > kMaxBytes) throw Corrupt("{} is over {} bytes", url_of(bucket, key), kMaxBytes);
    text += text_of(piece);
  });
  return text;
}

void fetch_object(Bucket& bucket, const Manifest& manifest, const ObjectRef& object, const ByteSink& sink) {
  const std::string key = manifest.key_of(object);
  Hasher hasher;
  std::uint64_t size = 0;
  bucket.get(key, [&](Bytes piece) {
    size += piece.size();
    if (size > object.size) throw Corrupt("{} is longer than its {} bytes", url_of(bucket, key), object.size);
    hasher.update(piece);
    sink(piece);
  });
  if (size < object.size) throw Corrupt("{} is cut short, with {} of {} bytes", url_of(bucket, key), size, object.size);
  if (hasher.finish() != object.hash) throw Corrupt("{} does not match its manifest's hash", url_of(bucket, key));
}

Files fetch_files(Bucket& bucket, const Manifest& manifest, std::string_view except) {
  Files files;
  for (const ObjectRef& object : manifest.objects) {
    if (object.file == except) continue;
    std::string& content = files[object.file];
    fetch_object(bucket, manifest, object, [&](Bytes piece) { content += text_of(piece); });
  }
  return files;
}

}  // namespace noria
