#pragma once

#include <optional>
#include <span>
#include <vector>

#include "noria/weights/chunk_decoder.h"
#include "noria/weights/delta.h"

namespace noria {

// Applies deltas that fit, one after another, to a copy of one chunk, a block at a time.
// The blocks must not be trusted before the chunk's hash has been checked.
class ChunkReplay {
 public:
  // `start` is the content of the chunk at this index.
  ChunkReplay(const Chunk& start, std::size_t chunk, std::span<const Delta> deltas);

  // The next block of the result, valid until the next call. Empty after the last.
  Bytes next();
  // The words in which that block differs from the start's, when that is known without comparing.
  std::optional<std::span<const std::uint16_t>> changed_words() const { return changed_words_; }
  // Of the blocks so far.
  Hash hash() const { return hasher_.finish(); }

 private:
  Bytes rest_;
  std::vector<ChunkDecoder> decoders_;
  Hasher hasher_;
  std::optional<std::span<const std::uint16_t>> changed_words_;
  ChunkDecoder::Scratch scratch_;
  alignas(64) std::array<std::byte, kBlockBytes> block_;
};

// Gives the sink every block, and returns the hash.
Hash replay_chunk(const Weights& start, std::size_t chunk, std::span<const Delta> deltas, const ByteSink& sink);

// What it takes to bring some tiles to a version.
struct Replay {
  // Their holders are writable.
  Tiles target;
  // Tiles of the same shapes. Null if the deltas start from the target itself.
  const Tiles* start = nullptr;
  std::span<const Delta> deltas;
  Hash expected;

  const Tiles& source() const { return start != nullptr ? *start : target; }
  // Throws Corrupt unless chunks with these hashes are the expected result.
  void check(std::span<const Hash> chunk_hashes) const;
  // Writes the result straight to the target, which is ruined if this throws. A Patch is for weights that are in use.
  void overwrite() const;
};

}  // namespace noria
