#include "noria/weights/chunk_encoder.h"

#include <vector>

#include "noria/weights/chunk_model.h"
#include "noria/weights/chunk_table.h"

namespace noria {
namespace {

template <class Word>
struct Change {
  std::uint8_t exponent;  // Of the old word.
  // In ULPs, for a float that keeps its sign. It wraps around, so that every pair of words has a step.
  std::make_signed_t<Word> step;
};

unsigned octave_of(int step) { return std::bit_width(static_cast<unsigned>(std::abs(step))) - 1; }

// Codes a chunk's changes, block by block.
template <class Word>
class ChangeWriter {
 public:
  ChangeWriter(const WordFormat& format, const Census& census)
      : table_(put_table(coder_, format, census)), steps_(table_) {
    for (unsigned exponent = 0; exponent <= format.exponent_mask; ++exponent) {
      hazards_[exponent] = table_.hazards[table_.class_of_exponent(exponent)];
    }
  }

  const HazardTable& table() const { return table_; }

  // `starts` has each change's place on the block's line, which is `length` long.
  [[gnu::flatten, gnu::noinline]] void put_block(std::span<const Change<Word>> changes, const std::int32_t* starts,
                                                 std::int32_t length) {
    // Locals stay in registers, where members would be read again after each store.
    RangeEncoder coder = coder_;
    std::int64_t origin = origin_;
    for (const auto [exponent, step] : changes) {
      std::uint64_t distance = *starts - origin;
      while (distance >= kReach) [[unlikely]] {
        coder.put(0, survival(kReach), kGapBits);
        distance -= kReach;
      }
      coder.put(survival(std::min<std::uint32_t>(distance + hazards_[exponent], kReach)), survival(distance), kGapBits);
      origin = *starts++ + hazards_[exponent];
      if (((step + 1) & ~2) == 0) [[likely]] {
        coder.put_flag(false, steps_.is_larger(exponent, 0));
      } else {
        put_large_step(coder, exponent, step);
      }
      coder.put_bit(step < 0);
    }
    coder_ = coder;
    origin_ = origin - length;
  }

  std::string finish() { return coder_.finish(); }

 private:
  void put_large_step(RangeEncoder& coder, unsigned exponent, int step) {
    const unsigned octave = octave_of(step);
    for (unsigned smaller = 0; smaller < octave; ++smaller) coder.put_flag(true, steps_.is_larger(exponent, smaller));
    if (octave + 1 < 8 * sizeof(Word)) coder.put_flag(false, steps_.is_larger(exponent, octave));
    coder.put_bits(std::abs(step) - (1U << octave), octave);
  }

  std::vector<std::uint32_t> buffer_;
  RangeEncoder coder_{buffer_};
  const HazardTable table_;
  StepModel steps_;
  std::array<std::uint16_t, 256> hazards_;  // By exponent.
  std::int64_t origin_ = 0;                 // The end of the last changed word, on the next block's line.
};

// The first pass hashes, finds the changes and counts them by exponent. The second codes them.
template <class Word>
class ChunkEncoder {
 public:
  ChunkEncoder(const OldBlock& old_block, const Chunk& now)
      : old_block_(old_block), now_(now.data), format_(WordFormat::of(now.dtype)) {}

  EncodedChunk run() {
    survey();
    if (result_.changed_words == 0) return std::move(result_);
    // Coding is slow for each change, and not worth it unless the steps alone leave half of the bits saved.
    const bool promising = step_bits_ <= now_.size() * 8 / 2;
    if (promising) code();
    if (!promising || result_.payload.size() >= now_.size()) result_.payload = text_of(now_);
    return std::move(result_);
  }

 private:
  // The exponents of all words are estimated from one stretch of this many in each block.
  static constexpr std::size_t kSampleWords = 64;

  Bytes old_at(std::size_t offset) {
    return old_block_(offset, slice(MutableBytes(scratch_), 0, now_.size() - offset));
  }

  void survey() {
    std::array<HashLanes, 2> hashes;
    BlockOffsets offsets;
    Bytes before;
    for (std::size_t offset = 0; offset < now_.size(); offset += kBlockBytes) {
      before = old_at(offset);
      const Bytes after = slice(now_, offset, kBlockBytes);
      const std::size_t segments = std::min(kBlockBytes, now_.size() - offset - 1) / HashLanes::kSegmentBytes;
      const std::size_t count = kernels_.hash_and_find_changes(before, after, sizeof(Word), offsets, segments, hashes);
      note_changes(before, after, std::span(offsets).first(count));
      sample(before);
    }
    if (before.size() >= HashLanes::kLeastBytes) {
      result_.old_hash = hashes[0].finish(before, now_.size());
      result_.new_hash = hashes[1].finish(now_, now_.size());
    } else {
      Hasher hasher;
      for (std::size_t offset = 0; offset < now_.size(); offset += kBlockBytes) hasher.update(old_at(offset));
      result_.old_hash = hasher.finish();
      result_.new_hash = hash_bytes(now_);
    }
  }

  void note_changes(Bytes before, Bytes after, std::span<const std::uint16_t> changed) {
    const WordFormat format = format_;
    const std::size_t first = result_.changed_words;
    result_.changed_words += changed.size();
    result_.changed_elements += count_elements(changed, format);
    block_counts_.push_back(changed.size());
    if (result_.changed_words > offsets_.size()) {
      offsets_.resize(std::min<std::size_t>(2 * result_.changed_words + 512, now_.size() / sizeof(Word)));
      changes_.resize(offsets_.size());
    }
    std::uint16_t* const offsets = offsets_.data() + first;
    const std::span changes(changes_.data() + first, changed.size());
    for (std::size_t i = 0; i < changed.size(); ++i) {
      const std::size_t offset = offsets[i] = changed[i];
      const Word from = load_word<Word>(before, offset);
      changes[i].step = load_word<Word>(after, offset) - from;
      ++census_.changed[changes[i].exponent = format.exponent(from)];
    }
    // Only dense blocks can make a chunk not worth coding.
    if (changed.size() < before.size() / 8) return;
    for (const Change<Word>& change : changes) step_bits_ += octave_of(change.step) + 3;
  }

  void sample(Bytes before) {
    const WordFormat format = format_;
    const std::size_t words = before.size() / sizeof(Word);
    // Small chunks give more of themselves. The stretch moves, so as not to meet the same columns in every block.
    const std::size_t size = std::min(words, kSampleWords * (now_.size() < kChunkBytes / 4 ? 2 : 1));
    const std::size_t first = block_counts_.size() * 5 * kSampleWords % (words - size + 1);
    const auto tally = [&](std::size_t i, std::size_t which) {
      ++sampled_[which][format.exponent(load_word<Word>(before, first + i))];
    };
    std::size_t i = 0;
#pragma GCC unroll 4
    for (; i + 1 < size; i += 2) {
      tally(i, 0);
      tally(i + 1, 1);
    }
    if (i < size) tally(i, 0);
  }

  void code() {
    for (const auto& tally : sampled_) {
      std::ranges::transform(census_.sampled, tally, census_.sampled.begin(), std::plus());
    }
    census_.words = now_.size() / sizeof(Word);
    ChangeWriter<Word> writer(format_, census_);
    std::array<std::int32_t, kBlockBytes / sizeof(Word)> starts;
    for (std::size_t index = 0, done = 0; done < result_.changed_words; done += block_counts_[index++]) {
      const Bytes before = old_at(index * kBlockBytes);
      const auto offsets = std::span(offsets_).subspan(done, block_counts_[index]);
      const std::int32_t length =
          kernels_.find_starts(before, writer.table(), offsets, starts.data(), before.data() + before.size());
      writer.put_block(std::span(changes_).subspan(done, offsets.size()), starts.data(), length);
    }
    result_.payload = writer.finish();
  }

  const OldBlock& old_block_;
  const Bytes now_;
  const WordFormat format_;
  const ScanKernels& kernels_ = scan_kernels();
  alignas(64) std::array<std::byte, kBlockBytes> scratch_;
  // Each change's place in its block, and the rest of it. Both have room for more.
  std::vector<std::uint16_t> offsets_;
  std::vector<Change<Word>> changes_;
  std::vector<std::uint16_t> block_counts_;
  Census census_;
  // Neighbours often have one exponent, and in a single tally each increment would wait for the last.
  std::array<std::array<std::uint32_t, 256>, 2> sampled_{};
  std::size_t step_bits_ = 0;
  EncodedChunk result_;
};

}  // namespace

EncodedChunk encode_chunk(const OldBlock& old_block, const Chunk& now) {
  return with_word_type(WordFormat::of(now.dtype),
                        [&]<class Word>(Word) { return ChunkEncoder<Word>(old_block, now).run(); });
}

}  // namespace noria
