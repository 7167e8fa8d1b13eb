#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "noria/base/bytes.h"

namespace noria {

// XXH3-128 in its canonical, big-endian form. It finds accidents; it is no defence against someone who can write to
// the bucket.
struct Hash {
  std::array<std::uint8_t, 16> bytes{};

  // 32 lower-case digits, as `xxhsum -H2` prints them.
  std::string hex() const;
  static std::optional<Hash> parse(std::string_view hex);
  bool operator==(const Hash&) const = default;
};

class Hasher {
 public:
  Hasher();
  void update(Bytes bytes);
  Hash finish() const;

 private:
  std::unique_ptr<void, void (*)(void*)> state_;
};

Hash hash_bytes(Bytes bytes);

}  // namespace noria
