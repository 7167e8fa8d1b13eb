#pragma once

#include <array>
#include <cstdint>

#include "noria/weights/hash.h"

namespace noria {

// XXH3-128 of a long input, opened up so that the encoder can hash two inputs in the loop that compares them. The
// library's own loop would read each block once more, and leave the memory idle meanwhile.
struct HashLanes {
  static constexpr std::size_t kStripeBytes = 64;
  static constexpr std::size_t kSegmentBytes = 16 * kStripeBytes;
  // The library hashes anything shorter in other ways.
  static constexpr std::size_t kLeastBytes = 241;
  // A segment's stripes take their keys from the secret at steps of 8 bytes. It then scrambles the lanes.
  static constexpr std::size_t kScrambleKey = 128;
  static constexpr std::uint32_t kScrambleFactor = 0x9E3779B1;
  static Bytes secret();

  // Whole segments, which must not reach the input's last byte.
  void add_segments(Bytes segments);
  // `end` is the input's end: at least a stripe, and at least what add_segments() has not had.
  Hash finish(Bytes end, std::size_t input_bytes) const;

  alignas(64) std::array<std::uint64_t, 8> lanes = {0xC2B2AE3D,         0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F,
                                                    0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x85EBCA77,
                                                    0x27D4EB2F165667C5, kScrambleFactor};
};

}  // namespace noria
