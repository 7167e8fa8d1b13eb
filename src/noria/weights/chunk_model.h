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
// The bits of a float do just that as they count down.
constexpr std::uint32_t survival(std::uint32_t distance) {
  constexpr auto kAll = std::bit_cast<std::uint32_t>(float{1 << kGapBits});
  return static_cast<std::int32_t>(std::bit_cast<float>(kAll - (distance << (23 - kHalfLifeBits))));
}

// The distance d with survival(d + 1) <= point < survival(d). The point is at least survival(kReach).
constexpr std::uint32_t distance_at(std::uint32_t point) {
  const unsigned shift = std::bit_width(point) - 1 - kHalfLifeBits;
  return kReach - shift * kHalfLife + 2 * kHalfLife - 1 - (point >> shift);
}

// Whether a step is 2^(octave + 1) ULPs or more, given that it is 2^octave or more. That depends on the step's absolute
// size, so on the sum of exponent and octave. Rounding makes octave 0 a case of its own.
class StepModel {
 public:
  // Every flag starts from an even chance, as in format version 1.
  explicit StepModel(unsigned first_exponent) {
    for (int size = 0; size < std::ssize(contexts_); ++size) {
      contexts_[size] = std::clamp(size - static_cast<int>(first_exponent) + kBelowWindow, 0, kContexts - 1);
    }
  }

  // Steps of several ULPs are common only in the classes where few words stay as they are.
  explicit StepModel(const HazardTable& table) : StepModel(table.first_exponent) {
    for (int context = 0; context < kContexts; ++context) {
      const std::uint64_t hazard = table.hazards[std::max(context - kBelowWindow, 0)];
      const std::uint32_t chance = (kEvenHazard * kEvenHazard << 16) / (kEvenHazard * kEvenHazard + hazard * hazard);
      flags_[0][context] = flags_[1][context] = FlagModel(std::min(chance, kSurest), kGuessWorth);
    }
  }

  FlagModel& is_larger(unsigned exponent, unsigned octave) { return flags_[octave > 0][contexts_[exponent + octave]]; }

 private:
  static constexpr int kBelowWindow = 2;
  static constexpr int kContexts = kBelowWindow + kClasses;
  static constexpr std::uint64_t kEvenHazard = 20480;
  static constexpr std::uint32_t kSurest = 65408;
  static constexpr std::uint16_t kGuessWorth = 8;

  std::array<std::uint8_t, 256 + 16> contexts_;
  std::array<std::array<FlagModel, kContexts>, 2> flags_;
};

}  // namespace noria
