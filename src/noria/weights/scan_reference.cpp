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

void sum_hazards(Bytes block, const HazardTable& table, BlockHazards& result, const std::byte* /*upcoming*/) {
  sum_hazards_from(0, block, table, result);
}

void find_starts(const BlockHazards& block, const HazardTable& table, std::span<const std::uint16_t> words,
                 std::int32_t* starts) {
  for (const std::size_t word : words) {
    std::int32_t start = block.sums[word / kGroupWords];
    for (std::size_t i = word - word % kGroupWords; i < word; ++i) start += table.hazards[block.classes[i]];
    *starts++ = start;
  }
}

std::size_t find_group(const BlockHazards& block, std::size_t from, std::int32_t point) {
  while (block.sums[from + 1] <= point) ++from;
  return from;
}

}  // namespace

const ScanKernels kKernels = {find_changes, sum_hazards, find_starts, find_group};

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

}  // namespace noria::reference
