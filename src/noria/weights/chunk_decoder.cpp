#include "noria/weights/chunk_decoder.h"

#include "noria/weights/chunk_table.h"

namespace noria {
namespace {

// Where on the block's line each word of a group starts, and where the last one ends.
std::array<std::int32_t, kGroupWords + 1> group_bounds(const BlockHazards& block, const HazardTable& table,
                                                       std::size_t group) {
  std::array<std::int32_t, kGroupWords + 1> bounds;
  std::int32_t sum = bounds[0] = block.sums[group];
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kGroupWords; ++i) {
    bounds[i + 1] = sum += table.hazards[block.classes[group * kGroupWords + i]];
  }
  return bounds;
}

template <class Word>
Word get_stepped(RangeDecoder& coder, StepModel& model, unsigned exponent, Word from) {
  unsigned size = 1;
  if (coder.get_flag(model.is_larger(exponent, 0))) [[unlikely]] {
    unsigned octave = 1;
    while (octave + 1 < 8 * sizeof(Word) && coder.get_flag(model.is_larger(exponent, octave))) ++octave;
    size = (1U << octave) + coder.get_bits(octave);
  }
  return from + size - (2 * size & -static_cast<unsigned>(coder.get_bit()));
}

}  // namespace

ChunkDecoder::ChunkDecoder(const Chunk& chunk, std::uint32_t changed_words, Bytes payload, std::uint32_t format_version)
    : coder_(payload) {
  if (payload.size() == chunk.data.size()) {
    stored_ = payload;
  } else if (changed_words > 0) {
    remaining_ = changed_words;
    table_ = get_table(coder_, WordFormat::of(chunk.dtype), format_version);
    steps_ = format_version < 2 ? StepModel(table_.first_exponent) : StepModel(table_);
  }
}

std::optional<std::span<const std::uint16_t>> ChunkDecoder::decode(MutableBytes block, Scratch& scratch,
                                                                   const std::byte* upcoming) {
  if (!stored_.empty()) {
    std::memcpy(block.data(), stored_.data(), block.size());
    stored_ = stored_.subspan(block.size());
    return std::nullopt;
  }
  if (remaining_ == 0) return std::span(scratch.changed).first(0);
  kernels_->sum_hazards(block, table_, scratch.hazards, upcoming);
  return std::span(scratch.changed).first(with_word_type(table_.format, [&]<class Word>(Word) {
    return decode_words<Word>(block, scratch);
  }));
}

template <class Word>
std::size_t ChunkDecoder::decode_words(MutableBytes block, Scratch& scratch) {
  const BlockHazards& hazards = scratch.hazards;
  // Locals stay in registers, where members would be read again after each store to the block.
  RangeDecoder coder = coder_;
  std::int64_t origin = origin_;
  std::size_t count = 0;
  std::size_t group = 0;
  while (count < remaining_ && origin < hazards.total) {
    const std::uint32_t symbol = coder.peek(kGapBits);
    if (symbol < survival(kReach)) {
      coder.take(0, survival(kReach), kGapBits);
      origin += kReach;
      continue;
    }
    const std::int64_t point = origin + distance_at(symbol);
    if (point >= hazards.total) break;  // The next block peeks at the same symbol.

    group = kernels_->find_group(hazards, group, point);
    const auto bounds = group_bounds(hazards, table_, group);
    std::size_t lane = 0;
#pragma GCC unroll 8
    for (std::size_t i = 1; i < kGroupWords; ++i) lane += bounds[i] <= point;
    coder.take(survival(std::min<std::int64_t>(bounds[lane + 1] - origin, kReach)),
               survival(std::max<std::int64_t>(bounds[lane] - origin, 0)), kGapBits);
    origin = bounds[lane + 1];

    const std::size_t index = group * kGroupWords + lane;
    const Word from = load_word<Word>(block, index);
    store_word(block, index, get_stepped(coder, steps_, table_.format.exponent(from), from));
    scratch.changed[count++] = index;
  }
  coder_ = coder;
  origin_ = origin - hazards.total;
  remaining_ -= count;
  return count;
}

}  // namespace noria
