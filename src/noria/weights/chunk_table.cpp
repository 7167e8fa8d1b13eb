#include "noria/weights/chunk_table.h"

#include <cmath>
#include <numeric>

#include "noria/weights/chunk_model.h"

namespace noria {
namespace {

// Hazards are stored in steps of half an octave: 0, 1, 2, 3, 4, 6, 8, 12, ... 49152.
constexpr unsigned kHazardCodeBits = 5;
constexpr unsigned kHazardCodes = 1 << kHazardCodeBits;
constexpr std::uint16_t hazard_of_code(unsigned code) { return code == 0 ? 0 : ((2 + code % 2) << (code / 2)) / 2; }

// From the code of the class above. With half the gap between floats, a word is twice as likely to change.
constexpr unsigned expected_code(unsigned above) { return above == 0 ? 0 : std::min(above + 2, kHazardCodes - 1); }

// About what it takes to write a code that is as expected, one off, or any other.
constexpr float kBitsIfExpected = 0.5F;
constexpr float kBitsIfNear = 4;
constexpr float kBitsIfFar = 8;

struct ClassCounts {
  float changed = 0;
  float unchanged = 0;
};

// The window's last class but one is the exponent above which only a few changes lie, or the next one if it has any
// of those. The last class then often has none, and costs nothing.
unsigned choose_first_exponent(const Census& census) {
  const std::size_t few = std::reduce(census.changed.begin(), census.changed.end()) / 50;
  unsigned top = census.changed.size() - 1;
  for (std::size_t above = 0; above + census.changed[top] <= few; --top) above += census.changed[top];
  top += top + 1 < census.changed.size() && census.changed[top + 1] > 0;
  return top - std::min<unsigned>(top, kClasses - 2);
}

// Most changes are in words so small that the sample has few of them. Weights lie evenly around zero, so such a class
// is taken to have half as many as the one above it, as far as the sample allows.
std::array<ClassCounts, kClasses> estimate_counts(const Census& census, const HazardTable& table) {
  constexpr float kEnoughSamples = 64;
  std::array<ClassCounts, kClasses> counts{};
  std::array<std::uint32_t, kClasses> changed{};
  std::array<std::uint32_t, kClasses> sampled{};
  for (unsigned exponent = 0; exponent <= table.format.exponent_mask; ++exponent) {
    changed[table.class_of_exponent(exponent)] += census.changed[exponent];
    sampled[table.class_of_exponent(exponent)] += census.sampled[exponent];
  }
  const float scale = static_cast<float>(census.words) / std::reduce(sampled.begin(), sampled.end());
  float expected = 0;
  for (std::size_t i = kClasses; i-- > 0;) {
    const float seen = sampled[i];
    const float doubt = seen < kEnoughSamples && scale > 1 ? 2 * std::sqrt(seen + 1) : 0;
    expected = std::clamp(expected / 2, std::max(seen - doubt, 0.F), seen + doubt);
    counts[i] = {static_cast<float>(changed[i]), std::max(expected * scale - changed[i], 0.F)};
  }
  return counts;
}

// The cheapest path through the classes, from the last to the first.
std::array<unsigned, kClasses> choose_codes(const std::array<ClassCounts, kClasses>& counts) {
  static const auto kBitsOfChange = [] {
    std::array<float, kHazardCodes> bits{1e30F};
    for (unsigned code = 1; code < kHazardCodes; ++code) {
      bits[code] = -std::log2(1 - std::exp2(-1.F * hazard_of_code(code) / kHalfLife));
    }
    return bits;
  }();
  std::array<std::array<std::uint8_t, kHazardCodes>, kClasses> code_above;
  std::array<float, kHazardCodes> bits;
  bits.fill(1e30F);
  bits[0] = 0;
  const auto cheapest = [&] { return std::ranges::min_element(bits) - bits.begin(); };
  for (std::size_t i = kClasses; i-- > 0;) {
    std::array<float, kHazardCodes> next;
    code_above[i].fill(cheapest());
    next.fill(bits[code_above[i][0]] + kBitsIfFar);
    // A class far from the cheapest code is better reached from that one.
    const float limit = next[0];
    for (unsigned above = 0; above < kHazardCodes; ++above) {
      if (bits[above] >= limit) continue;
      for (const int off : {-1, 0, 1}) {
        const unsigned code = (expected_code(above) + off) % kHazardCodes;
        if (const float total = bits[above] + (off == 0 ? kBitsIfExpected : kBitsIfNear); total < next[code]) {
          next[code] = total;
          code_above[i][code] = above;
        }
      }
    }
    for (unsigned code = 0; code < kHazardCodes; ++code) {
      bits[code] =
          next[code] + counts[i].changed * kBitsOfChange[code] + counts[i].unchanged / kHalfLife * hazard_of_code(code);
    }
  }
  std::array<unsigned, kClasses> codes{static_cast<unsigned>(cheapest())};
  for (std::size_t i = 1; i < kClasses; ++i) codes[i] = code_above[i - 1][codes[i - 1]];
  return codes;
}

}  // namespace

HazardTable put_table(RangeEncoder& coder, const WordFormat& format, const Census& census) {
  HazardTable table{format, choose_first_exponent(census)};
  const std::array<unsigned, kClasses> codes = choose_codes(estimate_counts(census, table));
  coder.put_bits(table.first_exponent, 8);
  FlagModel is_unexpected;
  FlagModel is_far;
  for (std::size_t i = kClasses; i-- > 0;) {
    table.hazards[i] = hazard_of_code(codes[i]);
    const unsigned off = (codes[i] - expected_code(i + 1 < kClasses ? codes[i + 1] : 0)) % kHazardCodes;
    coder.put_flag(off != 0, is_unexpected);
    if (off == 0) continue;
    const bool far = off != 1 && off != kHazardCodes - 1;
    coder.put_flag(far, is_far);
    far ? coder.put_bits(codes[i], kHazardCodeBits) : coder.put_bits(off == 1, 1);
  }
  return table;
}

HazardTable get_table(RangeDecoder& coder, const WordFormat& format, std::uint32_t format_version) {
  HazardTable table{format, coder.get_bits(8)};
  if (format_version < 2) {
    for (std::uint16_t& hazard : table.hazards) hazard = hazard_of_code(std::max(coder.get_bits(kHazardCodeBits), 1U));
    return table;
  }
  FlagModel is_unexpected;
  FlagModel is_far;
  unsigned code = 0;
  for (std::size_t i = kClasses; i-- > 0;) {
    code = expected_code(code);
    if (coder.get_flag(is_unexpected)) {
      code = coder.get_flag(is_far) ? coder.get_bits(kHazardCodeBits) : (code + 2 * coder.get_bit() - 1) % kHazardCodes;
    }
    table.hazards[i] = hazard_of_code(code);
  }
  return table;
}

}  // namespace noria
