#pragma once

#include <array>
#include <cstdint>

#include "noria/weights/hash_lanes.h"
#include "noria/weights/words.h"

// The loops of the codec that touch every weight. They work on blocks that stay in the first-level cache.
namespace noria {

inline constexpr std::size_t kBlockBytes = 8192;
inline constexpr std::size_t kClasses = 16;
inline constexpr std::size_t kGroupWords = 8;
// How far past the end of a result a kernel may write or read.
inline constexpr std::size_t kScanSlack = 32;

using BlockOffsets = std::array<std::uint16_t, kBlockBytes + kScanSlack>;

// How likely a word is to change, by its class: its exponent's place in a window of kClasses exponents.
struct HazardTable {
  WordFormat format;
  unsigned first_exponent = 0;
  std::array<std::uint16_t, kClasses> hazards{};

  unsigned class_of_exponent(unsigned exponent) const {
    return std::min<unsigned>(exponent - std::min(exponent, first_exponent), kClasses - 1);
  }
  unsigned hazard_of_word(unsigned word) const { return hazards[class_of_exponent(format.exponent(word))]; }
};

struct BlockHazards {
  alignas(64) std::array<std::uint8_t, kBlockBytes + kScanSlack> classes{};
  // sums[g] is the total hazard of the words before group g. After the block's total come kScanSlack times INT32_MAX.
  alignas(64) std::array<std::int32_t, kBlockBytes / kGroupWords + 1 + kScanSlack> sums{};
  std::int32_t total = 0;
};

struct ScanKernels {
  // Lists the words in which two blocks differ, in rising order, and returns their number.
  std::size_t (*find_changes)(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets);
  // The same, while it adds the first `segments` of each block to that block's hash, and prefetches what follows both.
  std::size_t (*hash_and_find_changes)(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets,
                                       std::size_t segments, std::array<HashLanes, 2>& hashes);
  // Meanwhile the next two may prefetch as many bytes from `upcoming`.
  void (*sum_hazards)(Bytes block, const HazardTable& table, BlockHazards& result, const std::byte* upcoming);
  // For each of these words, which rise, the total hazard of those before it. Returns the block's total.
  std::int32_t (*find_starts)(Bytes block, const HazardTable& table, std::span<const std::uint16_t> words,
                              std::int32_t* starts, const std::byte* upcoming);
  // The last group whose sum is at most `point`. It is `from` or a later one.
  std::size_t (*find_group)(const BlockHazards& block, std::size_t from, std::int32_t point);
};

// The fastest kernels that this processor runs.
const ScanKernels& scan_kernels();

// What every vector kernel must match. They finish a vector kernel's work too, from the word at which it stopped.
namespace reference {
extern const ScanKernels kKernels;
std::size_t find_changes_from(std::size_t first, Bytes before, Bytes after, std::size_t word_bytes, std::uint16_t* out);
void sum_hazards_from(std::size_t first, Bytes block, const HazardTable& table, BlockHazards& result);
std::int32_t find_starts_from(std::size_t first, std::int32_t sum, Bytes block, const HazardTable& table,
                              std::span<const std::uint16_t> words, std::int32_t* starts);
}  // namespace reference

}  // namespace noria
