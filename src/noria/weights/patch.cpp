#include "noria/weights/patch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/base/parallel.h"
#include "noria/weights/replay.h"

namespace noria {
namespace {

using Entry = std::uint32_t;
constexpr std::size_t kMaxStride = 0xffff;

// Collects a chunk's changed words as entries, until all of its bytes are the smaller form.
template <class Word>
class PieceWriter {
 public:
  explicit PieceWriter(const Chunk& live) : live_(live.data), format_(WordFormat::of(live.dtype)) {}

  // `known` lists the words that differ from the live ones, if the caller has them.
  void add(Bytes block, std::optional<std::span<const std::uint16_t>> known) {
    const Bytes current = live_.subspan(done_, block.size());
    const auto changed =
        known ? *known : std::span(offsets_).first(kernels_.find_changes(current, block, sizeof(Word), offsets_));
    changed_ += count_elements(changed, format_);
    if (whole_.empty() && !changed.empty()) add_entries(block, changed);
    if (!whole_.empty()) std::memcpy(&whole_[done_], block.data(), block.size());
    done_ += block.size();
  }

  Bytes content() const { return whole_.empty() ? std::as_bytes(std::span(entries_)) : Bytes(whole_); }
  std::size_t changed() const { return changed_; }

 private:
  void add_entries(Bytes block, std::span<const std::uint16_t> changed);

  const Bytes live_;
  const WordFormat format_;
  const ScanKernels& kernels_ = scan_kernels();
  BlockOffsets offsets_;
  std::vector<Entry> entries_;
  std::vector<std::byte> whole_;
  std::size_t done_ = 0;
  std::size_t last_word_ = 0;
  std::size_t changed_ = 0;
};

// Nearly every store misses the cache, and memory sets the pace. Prefetching and huge pages were measured to add
// nothing.
template <class Word>
void scatter(Bytes entries, MutableBytes target, const Strides& strides, std::size_t offset) {
  for (std::size_t i = 0; i < entries.size() / sizeof(Entry); ++i) {
    const auto entry = load_word<Entry>(entries, i);
    offset += (entry >> 16) * sizeof(Word);
    store_word(target, strides.place_of(offset) / sizeof(Word), static_cast<Word>(entry));
  }
}

template <class Word>
void PieceWriter<Word>::add_entries(Bytes block, std::span<const std::uint16_t> changed) {
  const std::size_t first_word = done_ / sizeof(Word);
  // A stride that does not fit is bridged by writing a word with the value that it has.
  while (first_word + changed[0] - last_word_ > kMaxStride) {
    last_word_ += kMaxStride;
    entries_.push_back(kMaxStride << 16 | load_word<Word>(live_, last_word_));
  }
  entries_.resize(entries_.size() + changed.size());
  Entry* entry = &entries_[entries_.size() - changed.size()];
  std::size_t last = last_word_;
  for (const std::size_t i : changed) {
    *entry++ = (first_word + i - last) << 16 | load_word<Word>(block, i);
    last = first_word + i;
  }
  last_word_ = last;
  if (content().size() >= live_.size()) {
    std::vector<std::byte> whole(live_.begin(), live_.end());
    scatter<Word>(content(), whole, Strides(), 0);
    whole_ = std::move(whole);
    entries_ = {};
  }
}

}  // namespace

// Keeps the pieces' content on the heap while the budget lasts, and in a scratch file after that.
class Patch::Builder {
 public:
  Builder(std::size_t chunks, std::uint64_t bytes)
      : pieces_(chunks), heap_left_(static_cast<std::int64_t>(bytes / 10)) {}

  // Any thread may call it.
  void add(std::size_t index, const Tiles::Part& part, Bytes content, std::size_t changed) {
    if (content.empty()) return;
    Piece& piece = pieces_[index] = {part.tile->holder, part.tile->strides, part.offset, part.size, {}, {}};
    changed_ += changed;
    if (heap_left_.fetch_sub(std::ssize(content)) >= std::ssize(content)) {
      const auto copy = std::make_shared<std::vector<std::byte>>(content.begin(), content.end());
      piece.content = *copy;
      piece.owner = copy;
      return;
    }
    const std::lock_guard lock(spilling_);
    if (!spill_) spill_.emplace();
    spilled_.push_back({&piece, content.size()});
    spill_->append(content);
  }

  Patch finish() {
    const Mapping<MutableBytes> file = spill_ ? spill_->map() : Mapping<MutableBytes>();
    Bytes rest = file.bytes;
    for (const auto& [piece, size] : spilled_) {
      piece->content = rest.first(size);
      piece->owner = file.owner;
      rest = rest.subspan(size);
    }
    std::erase_if(pieces_, [](const Piece& piece) { return piece.content.empty(); });
    std::ranges::stable_sort(pieces_, {}, [](const Piece& piece) -> const std::string& { return piece.tensor->name; });
    Patch patch;
    patch.pieces_ = std::move(pieces_);
    patch.changed_ = changed_;
    return patch;
  }

 private:
  std::vector<Piece> pieces_;
  std::atomic<std::uint64_t> changed_ = 0;
  std::atomic<std::int64_t> heap_left_;
  std::mutex spilling_;
  std::optional<ScratchFile> spill_;
  std::vector<std::pair<Piece*, std::size_t>> spilled_;
};

Patch Patch::stage(const LiveWeights& live, const Weights& start, std::span<const Delta> deltas, const Hash& expected) {
  check_same_layout(start, "the published weights", live, "this model");
  const Tiles other(start);
  const Replay replay{Tiles(live), &start == &live ? nullptr : &other, deltas, expected};
  return stage({&replay, 1});
}

Patch Patch::stage(std::span<const Replay> replays) {
  std::vector<std::pair<const Replay*, std::size_t>> chunks;
  std::uint64_t bytes = 0;
  for (const Replay& replay : replays) {
    for (const Delta& delta : replay.deltas) delta.check_fits(replay.target);
    for (std::size_t i = 0; i < replay.target.parts().size(); ++i) chunks.emplace_back(&replay, i);
    bytes += replay.target.bytes();
  }
  Builder builder(chunks.size(), bytes);
  std::vector<Hash> hashes(chunks.size());
  parallel_for(chunks.size(), [&](std::size_t task) {
    const Replay& job = *chunks[task].first;
    const std::size_t i = chunks[task].second;
    std::vector<std::byte> live_buffer, start_buffer;
    const Chunk live = job.target.chunk(i, live_buffer);
    with_word_type(WordFormat::of(live.dtype), [&]<class Word>(Word) {
      PieceWriter<Word> writer(live);
      ChunkReplay replay(job.start == nullptr ? live : job.start->chunk(i, start_buffer), i, job.deltas);
      for (Bytes block = replay.next(); !block.empty(); block = replay.next()) {
        writer.add(block, job.start == nullptr ? replay.changed_words() : std::nullopt);
      }
      hashes[task] = replay.hash();
      builder.add(task, job.target.parts()[i], writer.content(), writer.changed());
    });
  });
  std::span<const Hash> rest = hashes;
  for (const Replay& replay : replays) {
    replay.check(rest.first(replay.target.parts().size()));
    rest = rest.subspan(replay.target.parts().size());
  }
  return builder.finish();
}

void Patch::commit() noexcept {
  parallel_for(pieces_.size(), [this](std::size_t i) {
    const Piece& piece = pieces_[i];
    const MutableBytes target = LiveWeights::writable(piece.tensor->data);
    if (piece.is_whole()) {
      piece.strides.write(target, piece.offset, piece.content);
    } else {
      with_word_type(WordFormat::of(piece.tensor->dtype),
                     [&]<class Word>(Word) { scatter<Word>(piece.content, target, piece.strides, piece.offset); });
    }
  });
  committed_ = true;
}

std::optional<std::vector<std::int64_t>> Patch::positions(const TensorSpec& tensor) const {
  const WordFormat format = WordFormat::of(tensor.dtype);
  const int element_shift = std::countr_zero(format.bytes * format.words_per_element);
  std::vector<std::int64_t> positions;
  const auto is_earlier = [&](const Piece& piece) { return piece.tensor->name < tensor.name; };
  for (const Piece& piece : std::span(std::ranges::partition_point(pieces_, is_earlier), pieces_.end())) {
    if (piece.tensor->name != tensor.name) break;
    if (piece.is_whole()) return std::nullopt;
    std::size_t offset = piece.offset;
    for (std::size_t i = 0; i < piece.content.size() / sizeof(Entry); ++i) {
      offset += (load_word<Entry>(piece.content, i) >> 16) * format.bytes;
      const auto position = static_cast<std::int64_t>(piece.strides.place_of(offset) >> element_shift);
      if (positions.empty() || positions.back() != position) positions.push_back(position);
    }
  }
  // Tiles that lie side by side interleave.
  if (!std::ranges::is_sorted(positions)) std::ranges::sort(positions);
  return positions;
}

}  // namespace noria
