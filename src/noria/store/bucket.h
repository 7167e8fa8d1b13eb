#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "noria/base/bytes.h"
#include "noria/base/time.h"

namespace noria {

// Immutable objects under keys such as "manifests/0000000007.json". Any thread may call any method.
// A bucket behind a mount may show an object late, or short for a while, so readers check sizes and hashes.
// A bucket on the network rides out passing faults by itself, and throws Retryable only once its patience has run out.
class Bucket {
 public:
  virtual ~Bucket() = default;

  // For messages. It holds no secret.
  virtual std::string url() const = 0;
  // Creates the object, or returns false and changes nothing if the key is taken. If `content` throws, no object
  // appears. A bucket that retries may call `content` again.
  [[nodiscard]] virtual bool put(const std::string& key, const ByteSource& content) = 0;
  // Streams the object. Throws NotFound.
  virtual void get(const std::string& key, const ByteSink& sink) = 0;
  // The keys at any depth under `folder`, which has no slash at its end, in byte order.
  virtual std::vector<std::string> list(const std::string& folder) = 0;
  // A missing object is not an error.
  virtual void remove(const std::string& key) = 0;

  // Streams `size` bytes from `offset` on, or fewer if the object ends sooner. By default it reads all of the object.
  virtual void get_range(const std::string& key, std::uint64_t offset, std::uint64_t size, const ByteSink& sink);
  // The part of list() that sorts after `key`.
  virtual std::vector<std::string> list_after(const std::string& folder, const std::string& key);
  // Throws BadInput with the cause if nothing can be written here. It leaves nothing behind.
  virtual void check_writable() {}
  // Frees what killed writers have left of their uploads under `folder`. It breaks off a live upload too, so only the
  // run's owner calls it, before it writes there.
  virtual void discard_unfinished(const std::string& /*folder*/) {}
  // The pause that suits a reader who waits for new objects. It grows when a service's quota runs low.
  virtual Seconds poll_interval() const { return Seconds(0.02); }
  // How many objects are worth moving at once.
  virtual std::size_t parallelism() const { return 1; }
  // For stoppable(). Null if calls never wait for long.
  virtual std::shared_ptr<Bucket> stopped_by(const std::stop_token& /*stop*/) { return nullptr; }
};

// The same bucket, whose calls give up with an Error once a stop is requested, so that a thread in one can be joined.
std::shared_ptr<Bucket> stoppable(const std::shared_ptr<Bucket>& bucket, const std::stop_token& stop);

// A key is names joined by slashes. A name is letters, digits, '_', '-' and '.', and does not start with a dot.
bool is_valid_key(std::string_view key);
inline bool is_plain_name(std::string_view name) { return is_valid_key(name) && name.find('/') == std::string::npos; }

// Takes a path or a file:// URL, which need not exist before the first put, or an s3:// or hf:// URL (docs/buckets.md),
// which it tries to read. Throws BadInput with the cause.
std::shared_ptr<Bucket> open_bucket(const std::string& url);

}  // namespace noria
