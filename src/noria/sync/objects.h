#pragma once

#include <string>

#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"
#include "noria/weights/checkpoint.h"

// Checked reads and writes. Each read throws NotFound or Corrupt for an object that is late, short or altered.
namespace noria {

// For messages.
std::string url_of(const Bucket& bucket, const std::string& key);

inline constexpr std::size_t kMostRecordBytes = 1 << 25;
// A manifest, a layout or a claim, whose size nothing else gives.
std::string fetch_record(Bucket& bucket, const std::string& key);

// What the sink has received is right only if this returns.
void fetch_object(Bucket& bucket, const std::string& key, const ObjectRef& object, const ByteSink& sink);
void fetch_object(Bucket& bucket, const Manifest& manifest, const ObjectRef& object, const ByteSink& sink);

// Stores an object that only its writer would put under this key, and describes it. It reads `content` at least twice.
ObjectRef put_object(Bucket& bucket, const std::string& key, const std::string& file, const ByteSource& content);

// Whether the object is there with just these bytes.
bool holds(Bucket& bucket, const std::string& key, Bytes content);

// Reads an object back, and if it differs, calls `before_writing` and writes it again. Returns whether it is now sound.
bool mend(Bucket& bucket, const std::string& key, Bytes content, const std::function<void()>& before_writing = {});

// Calls request(0) to request(count - 1), as many at once as suits the bucket, and rethrows the first exception.
// Requests that move little are bound by their round trips, so more of those go at once.
void side_by_side(const Bucket& bucket, std::size_t count, const std::function<void(std::size_t)>& request,
                  bool are_small = false);

// The manifest's objects in memory.
Files fetch_files(Bucket& bucket, const Manifest& manifest);

}  // namespace noria
