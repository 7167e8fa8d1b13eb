#pragma once

#include <array>
#include <cstdint>

#include "noria/weights/box.h"
#include "noria/weights/hash.h"

namespace noria {

// The weights hash of a sharded run (docs/bucket-format.md). It is linear in the weights, so the digests of any boxes
// that cover a model once add up to the same value. It misses an accident with a chance of about 2^-60.
class Digest {
 public:
  Digest() = default;
  explicit Digest(const Hash& hash);
  // `part` has the values of the box at `offset` in a tensor of shape `whole`. It reads them in parallel.
  static Digest of(const TensorView& part, const Shape& offset, const Shape& whole);

  Digest& operator+=(const Digest& other);
  Hash hash() const;

 private:
  std::array<std::uint32_t, 4> lanes_{};
};

}  // namespace noria
