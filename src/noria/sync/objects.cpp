#include "noria/sync/objects.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <future>

#include "noria/base/error.h"

namespace noria {
namespace {

// All zeros if it is missing, or if the bucket itself finds it damaged.
Hash hash_as_read(Bucket& bucket, const std::string& key) {
  try {
    Hasher hasher;
    bucket.get(key, [&](Bytes piece) { hasher.update(piece); });
    return hasher.finish();
  } catch (const NotFound&) {
    return {};
  } catch (const Corrupt&) {
    return {};
  }
}

}  // namespace

std::string url_of(const Bucket& bucket, const std::string& key) { return fmt::format("{}/{}", bucket.url(), key); }

std::string fetch_record(Bucket& bucket, const std::string& key) {
  std::string text;
  bucket.get(key, [&](Bytes piece) {
    if (text.size() + piece.size() > kMostRecordBytes) {
      throw Corrupt("{} is over {} bytes", url_of(bucket, key), kMostRecordBytes);
    }
    text += text_of(piece);
  });
  return text;
}

void fetch_object(Bucket& bucket, const std::string& key, const ObjectRef& object, const ByteSink& sink) {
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

void fetch_object(Bucket& bucket, const Manifest& manifest, const ObjectRef& object, const ByteSink& sink) {
  fetch_object(bucket, manifest.key_of(object), object, sink);
}

ObjectRef put_object(Bucket& bucket, const std::string& key, const std::string& file, const ByteSource& content) {
  ObjectRef object{file, 0, {}};
  Hasher hasher;
  content([&](Bytes piece) {
    object.size += piece.size();
    hasher.update(piece);
  });
  object.hash = hasher.finish();
  // A key that is taken may be this very write, repeated after its acknowledgement was lost.
  if (!bucket.put(key, content)) fetch_object(bucket, key, object, [](Bytes) {});
  return object;
}

bool holds(Bucket& bucket, const std::string& key, Bytes content) {
  try {
    bucket.get(key, [&](Bytes piece) {
      if (!text_of(content).starts_with(text_of(piece))) throw Corrupt("it differs");
      content = content.subspan(piece.size());
    });
    return content.empty();
  } catch (const NotFound&) {
    return false;
  } catch (const Corrupt&) {
    return false;
  }
}

bool mend(Bucket& bucket, const std::string& key, Bytes content, const std::function<void()>& before_writing) {
  if (holds(bucket, key, content)) return true;
  // Writing again starts with a removal, which must not hit a sound copy. Only a bad one reads the same each time.
  const Hash sound = hash_bytes(content), found = hash_as_read(bucket, key);
  if (found == sound) return true;
  if (const Hash again = hash_as_read(bucket, key); again != found) return again == sound;
  if (before_writing) before_writing();
  spdlog::warn("{} is missing or damaged, and is written again", url_of(bucket, key));
  bucket.remove(key);
  static_cast<void>(bucket.put(key, source_of(content)));
  return holds(bucket, key, content);
}

// These wait for the network, so they have threads of their own rather than those of parallel_for.
void side_by_side(const Bucket& bucket, std::size_t count, const std::function<void(std::size_t)>& request,
                  bool are_small) {
  const std::size_t at_once = bucket.parallelism() * (are_small && bucket.parallelism() > 1 ? 8 : 1);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < count; i = next++) request(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(count, at_once)) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

Files fetch_files(Bucket& bucket, const Manifest& manifest) {
  Files files;
  for (const ObjectRef& object : manifest.objects) files.try_emplace(object.file);
  side_by_side(bucket, manifest.objects.size(), [&](std::size_t i) {
    std::string& content = files.at(manifest.objects[i].file);
    fetch_object(bucket, manifest, manifest.objects[i], [&](Bytes piece) { content += text_of(piece); });
  });
  return files;
}

}  // namespace noria
