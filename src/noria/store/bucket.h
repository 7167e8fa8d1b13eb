#pragma once

#include <memory>
#include <string>
#include <vector>

#include "noria/base/bytes.h"

namespace noria {

// Immutable objects under keys such as "manifests/0000000007.json". Any thread may call any method.
// A bucket behind a mount may show an object late, or short for a while, so readers check sizes and hashes.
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
};

// A key is names joined by slashes. A name is letters, digits, '_', '-' and '.', and does not start with a dot.
bool is_valid_key(std::string_view key);
inline bool is_plain_name(std::string_view name) { return is_valid_key(name) && name.find('/') == std::string::npos; }

// Takes a path or a file:// URL, which need not exist before the first put. Throws BadInput for any other scheme.
std::shared_ptr<Bucket> open_bucket(const std::string& url);

}  // namespace noria
