#include "noria/weights/patch.h"

#include <algorithm>
#include <atomic>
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
void scatter(Bytes entries, MutableBytes target) {
  std::size_t word = 0;
  for (std::size_t i = 0; i < entries.size() / sizeof(Entry); ++i) {
    const auto entry = load_word<Entry>(entries, i);
    word += entry >> 16;
    store_word(target, word, static_cast<Word>(entry));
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
    scatter<Word>(content(), whole);
    whole_ = std::move(whole);
    entries_ = {};
  }
}

}  // namespace

// Keeps the pieces' content on the heap while the budget lasts, and in a scratch file after that.
class Patch::Builder {
 public:
  explicit Builder(const LiveWeights& live)
      : live_(live), pieces_(live.chunks().size()), heap_left_(live.bytes() / 10) {}

  // Any thread may call it.
  void add(std::size_t index, Bytes content, std::size_t changed) {
    if (content.empty()) return;
    const Chunk& chunk = live_.chunks()[index];
    Piece& piece = pieces_[index] = {&live_.tensors()[chunk.tensor], chunk.offset, live_.writable(chunk.data), {}, {}};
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
    Patch patch;
    patch.pieces_ = std::move(pieces_);
    patch.changed_ = changed_;
    return patch;
  }

 private:
  const LiveWeights& live_;
  std::vector<Piece> pieces_;
  std::atomic<std::uint64_t> changed_ = 0;
  std::atomic<std::int64_t> heap_left_;
  std::mutex spilling_;
  std::optional<ScratchFile> spill_;
  std::vector<std::pair<Piece*, std::size_t>> spilled_;
};

Patch Patch::stage(const LiveWeights& live, const Weights& start, std::span<const Delta> deltas, const Hash& expected) {
  check_same_layout(start, "the published weights", live, "this model");
  for (const Delta& delta : deltas) delta.check_fits(start);
  Builder builder(live);
  std::vector<Hash> hashes(live.chunks().size());
  parallel_for(hashes.size(), [&](std::size_t i) {
    with_word_type(WordFormat::of(live.chunks()[i].dtype), [&]<class Word>(Word) {
      PieceWriter<Word> writer(live.chunks()[i]);
      ChunkReplay replay(start, i, deltas);
      for (Bytes block = replay.next(); !block.empty(); block = replay.next()) {
        writer.add(block, &start == &live ? replay.changed_words() : std::nullopt);
      }
      hashes[i] = replay.hash();
      builder.add(i, writer.content(), writer.changed());
    });
  });
  if (const Hash result = live.hash_from(hashes); result != expected) {
    throw Corrupt("the decoded weights have the hash {}, not {}", result.hex(), expected.hex());
  }
  return builder.finish();
}

void Patch::commit() noexcept {
  parallel_for(pieces_.size(), [this](std::size_t i) {
    const Piece& piece = pieces_[i];
    if (piece.is_whole()) {
      std::memcpy(piece.target.data(), piece.content.data(), piece.content.size());
    } else {
      with_word_type(WordFormat::of(piece.tensor->dtype),
                     [&]<class Word>(Word) { scatter<Word>(piece.content, piece.target); });
    }
  });
  committed_ = true;
}

std::optional<std::vector<std::int64_t>> Patch::positions(const TensorSpec& tensor) const {
  const WordFormat format = WordFormat::of(tensor.dtype);
  std::vector<std::int64_t> positions;
  const auto is_earlier = [&](const Piece& piece) { return piece.tensor->name < tensor.name; };
  for (const Piece& piece : std::span(std::ranges::partition_point(pieces_, is_earlier), pieces_.end())) {
    if (piece.tensor->name != tensor.name) break;
    if (piece.is_whole()) return std::nullopt;
    std::size_t word = piece.offset / format.bytes;
    for (std::size_t i = 0; i < piece.content.size() / sizeof(Entry); ++i) {
      word += load_word<Entry>(piece.content, i) >> 16;
      const auto position = static_cast<std::int64_t>(word / format.words_per_element);
      if (positions.empty() || positions.back() != position) positions.push_back(position);
    }
  }
  return positions;
}

}  // namespace noria
