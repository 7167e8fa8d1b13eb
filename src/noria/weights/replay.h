#pragma once

#include <optional>
#include <span>
#include <vector>

#include "noria/weights/chunk_decoder.h"
#include "noria/weights/delta.h"

namespace noria {

// Applies deltas that fit `start`, one after another, to a copy of one of its chunks, a block at a time.
// The blocks must not be trusted before the chunk's hash has been checked.
class ChunkReplay {
 public:
  ChunkReplay(const Weights& start, std::size_t chunk, std::span<const Delta> deltas);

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

}  // namespace noria
