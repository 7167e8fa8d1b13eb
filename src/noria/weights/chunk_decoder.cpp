#include "noria/weights/chunk_decoder.h"

namespace noria {
namespace {

template <class Word>
Word get_stepped(RangeDecoder& coder, StepModel& model, unsigned exponent, Word from) {
  unsigned octave = 0;
  while (octave + 1 < 8 * sizeof(Word) && coder.get_flag(model.is_larger(exponent, octave))) ++octave;
  const unsigned size = octave == 0 ? 1 : (1U << octave) + coder.get_bits(octave);
  return from + size - (2 * size & -static_cast<unsigned>(coder.get_bit()));
}

}  // namespace

ChunkDecoder::ChunkDecoder(const Chunk& chunk, std::uint32_t changed_words, Bytes payload) : coder_(payload) {
  if (payload.size() == chunk.data.size()) {
    stored_ = payload;
  } else if (changed_words > 0) {
    remaining_ = changed_words;
    table_.format = WordFormat::of(chunk.dtype);
    table_.first_exponent = coder_.get_bits(8);
    for (std::uint16_t& hazard : table_.hazards) hazard = hazard_of_code(coder_.get_bits(kHazardCodeBits));
    steps_ = StepModel(table_.first_exponent);
  }
}

void ChunkDecoder::decode(MutableBytes block, BlockHazards& hazards, const std::byte* upcoming) {
  if (!stored_.empty()) {
    std::memcpy(block.data(), stored_.data(), block.size());
    stored_ = stored_.subspan(block.size());
  } else if (remaining_ > 0) {
    kernels_->sum_hazards(block, table_, hazards, upcoming);
    with_word_type(table_.format, [&]<class Word>(Word) { decode_words<Word>(block, hazards); });
  }
}

template <class Word>
void ChunkDecoder::decode_words(MutableBytes block, const BlockHazards& hazards) {
  // Locals stay in registers, where members would be read again after each store to the block.
  RangeDecoder coder = coder_;
  std::int64_t origin = origin_;
  std::uint32_t remaining = remaining_;
  std::size_t group = 0;
  while (remaining > 0 && origin < hazards.total) {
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
    --remaining;
  }
  coder_ = coder;
  origin_ = origin - hazards.total;
  remaining_ = remaining;
}

}  // namespace noria
