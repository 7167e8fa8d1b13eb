#include "noria/weights/chunk_encoder.h"

#include <cmath>
#include <vector>

#include "noria/weights/chunk_model.h"

namespace noria {
namespace {

template <class Word>
struct Step {
  bool down;
  unsigned size;  // In ULPs, for a float that keeps its sign.

  // The difference wraps around, so that every pair of words has a step.
  Step(Word from, Word to) : Step(static_cast<std::make_signed_t<Word>>(to - from)) {}
  unsigned octave() const { return std::bit_width(size) - 1; }

 private:
  explicit Step(int difference) : down(difference < 0), size(std::abs(difference)) {}
};

// Nearest by ratio.
unsigned nearest_hazard_code(double hazard) {
  constexpr unsigned kLastCode = (1 << kHazardCodeBits) - 1;
  unsigned code = 0;
  while (code < kLastCode && hazard > std::sqrt(1.0 * hazard_of_code(code) * hazard_of_code(code + 1))) ++code;
  return code;
}

// The first pass finds the changes and counts them by exponent, and the second codes them.
template <class Word>
class ChunkEncoder {
 public:
  ChunkEncoder(const OldBlock& old_block, const Chunk& now) : old_block_(old_block), now_(now.data) {
    table_.format = WordFormat::of(now.dtype);
  }

  EncodedChunk run() {
    survey();
    result_.changed_words = offsets_.size();
    if (offsets_.empty()) return std::move(result_);
    // Coding is slow for each change, and not worth it unless the steps alone leave half of the bits saved.
    const bool promising = step_bits_ <= now_.size() * 8 / 2;
    if (promising) code();
    if (!promising || result_.payload.size() >= now_.size()) result_.payload = text_of(now_);
    return std::move(result_);
  }

 private:
  // The exponents of unchanged words are counted in one stretch of this many bytes in each block.
  static constexpr std::size_t kSampleBytes = 256;

  Bytes old_at(std::size_t offset) {
    return old_block_(offset, slice(MutableBytes(scratch_), 0, now_.size() - offset));
  }

  void survey() {
    Hasher old_hasher;
    Hasher new_hasher;
    BlockOffsets offsets;
    for (std::size_t offset = 0; offset < now_.size(); offset += kBlockBytes) {
      const Bytes before = old_at(offset);
      const Bytes after = slice(now_, offset, kBlockBytes);
      const auto changed = std::span(offsets).first(kernels_.find_changes(before, after, sizeof(Word), offsets));
      // The kernel has asked for the next old block. The next new one is fetched while memory would be idle.
      const std::byte* upcoming = after.data() + after.size();
      const auto prefetch_quarter = [&] {
        for (const std::byte* end = upcoming + kBlockBytes / 4; upcoming < end; upcoming += 64)
          __builtin_prefetch(upcoming, 0, 2);
      };
      prefetch_quarter();
      old_hasher.update(before);
      prefetch_quarter();
      new_hasher.update(after);
      prefetch_quarter();
      note_changes(before, after, changed);
      prefetch_quarter();
      sample_unchanged(before, after);
    }
    result_.old_hash = old_hasher.finish();
    result_.new_hash = new_hasher.finish();
  }

  void note_changes(Bytes before, Bytes after, std::span<const std::uint16_t> changed) {
    const WordFormat format = table_.format;
    result_.changed_elements += count_elements(changed, format);
    block_counts_.push_back(changed.size());
    offsets_.insert(offsets_.end(), changed.begin(), changed.end());
    values_.resize(offsets_.size());
    Word* value = values_.data() + values_.size() - changed.size();
    for (const std::size_t i : changed) {
      *value++ = load_word<Word>(after, i);
      ++changed_[format.exponent(load_word<Word>(before, i))];
    }
    // Only dense blocks can make a chunk not worth coding.
    if (changed.size() < before.size() / 8) return;
    for (const std::size_t i : changed)
      step_bits_ += Step<Word>(load_word<Word>(before, i), load_word<Word>(after, i)).octave() + 3;
  }

  void sample_unchanged(Bytes before, Bytes after) {
    const WordFormat format = table_.format;
    // Small chunks give more of themselves. The stretch moves, so as not to meet the same columns in every block.
    const std::size_t size = std::min(before.size(), kSampleBytes * (now_.size() < kChunkBytes / 4 ? 4 : 1));
    const std::size_t first = block_counts_.size() * 5 * kSampleBytes % (before.size() - size + sizeof(Word));
    for (std::size_t i = first / sizeof(Word); i < (first + size) / sizeof(Word); ++i) {
      const Word word = load_word<Word>(before, i);
      unchanged_[i % unchanged_.size()][format.exponent(word)] += word == load_word<Word>(after, i);
    }
    sampled_bytes_ += size;
  }

  // The window's last class but one is the exponent above which only a few changes lie.
  unsigned choose_first_exponent() const {
    unsigned top = changed_.size() - 1;
    for (std::size_t above = 0; above + changed_[top] <= offsets_.size() / 50; --top) above += changed_[top];
    return top - std::min<unsigned>(top, kClasses - 2);
  }

  void put_table(RangeEncoder& coder) {
    table_.first_exponent = choose_first_exponent();
    coder.put_bits(table_.first_exponent, 8);
    std::array<double, kClasses> changed{};
    std::array<double, kClasses> unchanged{};
    for (unsigned exponent = 0; exponent < changed_.size(); ++exponent) {
      changed[table_.class_of_exponent(exponent)] += changed_[exponent];
      for (const auto& counts : unchanged_) unchanged[table_.class_of_exponent(exponent)] += counts[exponent];
    }
    const double scale = static_cast<double>(now_.size()) / sampled_bytes_;
    for (std::size_t i = 0; i < kClasses; ++i) {
      const double odds = changed[i] / ((unchanged[i] + 0.5) * scale);
      const unsigned code = nearest_hazard_code(kHalfLife * std::log2(1 + odds));
      coder.put_bits(code, kHazardCodeBits);
      table_.hazards[i] = hazard_of_code(code);
    }
  }

  static void put_gap(RangeEncoder& coder, std::uint64_t distance, std::uint32_t hazard) {
    for (; distance >= kReach; distance -= kReach) coder.put(0, survival(kReach), kGapBits);
    coder.put(survival(std::min<std::uint32_t>(distance + hazard, kReach)), survival(distance), kGapBits);
  }

  static void put_step(RangeEncoder& coder, StepModel& model, unsigned exponent, Step<Word> step) {
    if (step.size == 1) [[likely]] {
      coder.put_flag(false, model.is_larger(exponent, 0));
    } else {
      const unsigned octave = step.octave();
      for (unsigned smaller = 0; smaller < octave; ++smaller) coder.put_flag(true, model.is_larger(exponent, smaller));
      if (octave + 1 < 8 * sizeof(Word)) coder.put_flag(false, model.is_larger(exponent, octave));
      coder.put_bits(step.size - (1U << octave), octave);
    }
    coder.put_bits(step.down, 1);
  }

  [[gnu::flatten, gnu::noinline]] void code() {
    RangeEncoder coder(result_.payload);
    put_table(coder);
    StepModel steps(table_.first_exponent);
    BlockHazards block;
    std::int64_t origin = 0;  // The end of the last changed word, on the current block's line.
    std::array<std::int32_t, kBlockBytes / sizeof(Word)> starts;
    const WordFormat format = table_.format;
    for (std::size_t index = 0, done = 0; done < offsets_.size(); done += block_counts_[index++]) {
      const Bytes before = old_at(index * kBlockBytes);
      const auto offsets = std::span(offsets_).subspan(done, block_counts_[index]);
      const Word* const values = &values_[done];
      kernels_.sum_hazards(before, table_, block, before.data() + before.size());
      kernels_.find_starts(block, table_, offsets, starts.data());
      for (std::size_t i = 0; i < offsets.size(); ++i) {
        const std::uint32_t hazard = table_.hazards[block.classes[offsets[i]]];
        put_gap(coder, starts[i] - origin, hazard);
        origin = starts[i] + hazard;
        const Word from = load_word<Word>(before, offsets[i]);
        put_step(coder, steps, format.exponent(from), {from, values[i]});
      }
      origin -= block.total;
    }
    coder.finish();
  }

  const OldBlock& old_block_;
  const Bytes now_;
  const ScanKernels& kernels_ = scan_kernels();
  alignas(64) std::array<std::byte, kBlockBytes> scratch_;
  // Of each change: its place in its block, and its new value.
  std::vector<std::uint16_t> offsets_;
  std::vector<Word> values_;
  std::vector<std::uint16_t> block_counts_;
  std::array<std::uint32_t, 256> changed_{};
  // Several tallies, because neighbours often have one exponent and each increment would wait for the last.
  std::array<std::array<std::uint32_t, 256>, 4> unchanged_{};
  std::size_t sampled_bytes_ = 0;
  std::size_t step_bits_ = 0;
  HazardTable table_;
  EncodedChunk result_;
};

}  // namespace

EncodedChunk encode_chunk(const OldBlock& old_block, const Chunk& now) {
  return with_word_type(WordFormat::of(now.dtype),
                        [&]<class Word>(Word) { return ChunkEncoder<Word>(old_block, now).run(); });
}

}  // namespace noria
