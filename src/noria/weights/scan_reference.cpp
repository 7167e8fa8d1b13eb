#include <algorithm>

#include "noria/weights/scan.h"

namespace noria::reference {
namespace {

unsigned word_at(Bytes block, std::size_t word_bytes, std::size_t index) {
  return word_bytes == 2 ? load_word<std::uint16_t>(block, index) : load_word<std::uint8_t>(block, index);
}

std::size_t find_changes(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets) {
  return find_changes_from(0, before, after, word_bytes, offsets.data());
}

std::size_t hash_and_find_changes(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets,
                                  std::size_t segments, std::array<HashLanes, 2>& hashes) {
  hashes[0].add_segments(before.first(segments * HashLanes::kSegmentBytes));
  hashes[1].add_segments(after.first(segments * HashLanes::kSegmentBytes));
  return find_changes(before, after, word_bytes, offsets);
}

void sum_hazards(Bytes block, const HazardTable& table, BlockHazards& result, const std::byte* /*upcoming*/) {
  sum_hazards_from(0, block, table, result);
}

std::int32_t find_starts(Bytes block, const HazardTable& table, std::span<const std::uint16_t> words,
                         std::int32_t* starts, const std::byte* /*upcoming*/) {
  return find_starts_from(0, 0, block, table, words, starts);
}

std::size_t find_group(const BlockHazards& block, std::size_t from, std::int32_t point) {
  while (block.sums[from + 1] <= point) ++from;
  return from;
}

}  // namespace

const ScanKernels kKernels = {find_changes, hash_and_find_changes, sum_hazards, find_starts, find_group};

std::size_t find_changes_from(std::size_t first, Bytes before, Bytes after, std::size_t word_bytes,
                              std::uint16_t* out) {
  std::size_t count = 0;
  for (std::size_t i = first; i * word_bytes < before.size(); ++i) {
    if (word_at(before, word_bytes, i) != word_at(after, word_bytes, i)) out[count++] = i;
  }
  return count;
}

void sum_hazards_from(std::size_t first, Bytes block, const HazardTable& table, BlockHazards& result) {
  const std::size_t words = block.size() / table.format.bytes;
  result.total = result.sums[first / kGroupWords];
  for (std::size_t i = first; i < words; ++i) {
    result.classes[i] = table.class_of_exponent(table.format.exponent(word_at(block, table.format.bytes, i)));
    result.total += table.hazards[result.classes[i]];
    result.sums[i / kGroupWords + 1] = result.total;
  }
  std::fill_n(&result.sums[(words + kGroupWords - 1) / kGroupWords + 1], kScanSlack, INT32_MAX);
}

std::int32_t find_starts_from(std::size_t first, std::int32_t sum, Bytes block, const HazardTable& table,
                              std::span<const std::uint16_t> words, std::int32_t* starts) {
  auto next = words.begin();
  for (std::size_t i = first; i * table.format.bytes < block.size(); ++i) {
    if (next != words.end() && *next == i) starts[next++ - words.begin()] = sum;
    sum += table.hazard_of_word(word_at(block, table.format.bytes, i));
  }
  return sum;
}

}  // namespace noria::reference
