#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "noria/weights/range_coder.h"
#include "noria/weights/scan.h"

// What the encoder and the decoder of a chunk agree on. docs/delta-format.md is the specification.
//
// Lay the old words end to end on a line, each as long as its hazard. Changes then fall on the line at an even rate, so
// that the distance from one to the next has a single, exponential distribution whatever the exponents in between. A
// change is coded as the stretch of that distribution which its word covers. Ranking each change among the words of its
// exponent would use the same context, but needs a count for every exponent where this needs one running sum, and
// yields the changes out of order.
namespace noria {

// The chance of no change halves over this distance.
inline constexpr unsigned kHalfLifeBits = 13;
inline constexpr std::uint32_t kHalfLife = 1 << kHalfLifeBits;
// One symbol reaches this far. The interval [0, survival(kReach)) says that the next change lies further on.
inline constexpr std::uint32_t kReach = 10 * kHalfLife;
inline constexpr unsigned kGapBits = 24;

// 2^24 * 2^(-distance / kHalfLife), with straight lines between the halvings. The distance is at most kReach.
constexpr std::uint32_t survival(std::uint32_t distance) {
  return (2 * kHalfLife - distance % kHalfLife) << (kReach / kHalfLife - distance / kHalfLife);
}

// The distance d with survival(d + 1) <= point < survival(d). The point is at least survival(kReach).
constexpr std::uint32_t distance_at(std::uint32_t point) {
  const unsigned shift = std::bit_width(point) - 1 - kHalfLifeBits;
  return kReach - shift * kHalfLife + 2 * kHalfLife - 1 - (point >> shift);
}

// Hazards are stored in steps of half an octave: 1, 1, 2, 3, 4, 6, 8, 12, ... 49152.
inline constexpr unsigned kHazardCodeBits = 5;
constexpr std::uint16_t hazard_of_code(unsigned code) { return ((2 + code % 2) << (code / 2)) / 2; }

// Where on the block's line each word of a group starts, and where the last one ends.
inline std::array<std::int32_t, kGroupWords + 1> group_bounds(const BlockHazards& block, const HazardTable& table,
                                                              std::size_t group) {
  std::array<std::int32_t, kGroupWords + 1> bounds;
  std::int32_t sum = bounds[0] = block.sums[group];
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kGroupWords; ++i) {
    bounds[i + 1] = sum += table.hazards[block.classes[group * kGroupWords + i]];
  }
  return bounds;
}

// Whether a step is 2^(octave + 1) ULPs or more, given that it is 2^octave or more. That depends on the step's absolute
// size, so on the sum of exponent and octave. Rounding makes octave 0 a case of its own.
class StepModel {
 public:
  explicit StepModel(unsigned first_exponent) : origin_(static_cast<int>(first_exponent) - kBelowWindow) {}

  FlagModel& is_larger(unsigned exponent, unsigned octave) {
    return flags_[octave > 0][std::clamp(static_cast<int>(exponent + octave) - origin_, 0, kContexts - 1)];
  }

 private:
  static constexpr int kBelowWindow = 2;
  static constexpr int kContexts = 18;

  int origin_;
  std::array<std::array<FlagModel, kContexts>, 2> flags_;
};

}  // namespace noria
