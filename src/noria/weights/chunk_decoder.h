#pragma once

#include <cstdint>
#include <optional>

#include "noria/weights/chunk_model.h"
#include "noria/weights/delta.h"

namespace noria {

// Turns a chunk's old content into its new one, block by block. It is safe on any input, but a wrong payload or wrong
// old content gives wrong words, which only the result's hash reveals.
class ChunkDecoder {
 public:
  ChunkDecoder(const Chunk& chunk, std::uint32_t changed_words, Bytes payload,
               std::uint32_t format_version = kDeltaFormatVersion);

  // Decoders that take turns can share it.
  struct Scratch {
    BlockHazards hazards;
    BlockOffsets changed;
  };

  // Rewrites the next block, which has kBlockBytes unless it is the last, and lists the words that it has changed,
  // unless the chunk is stored whole. `upcoming` is memory that the caller will read next.
  std::optional<std::span<const std::uint16_t>> decode(MutableBytes block, Scratch& scratch, const std::byte* upcoming);

 private:
  template <class Word>
  std::size_t decode_words(MutableBytes block, Scratch& scratch);

  const ScanKernels* kernels_ = &scan_kernels();
  Bytes stored_;  // The rest of a chunk that is stored as it is.
  std::uint32_t remaining_ = 0;
  RangeDecoder coder_;
  HazardTable table_;
  StepModel steps_{0};
  // Where the next gap is counted from, on the line of the next block.
  std::int64_t origin_ = 0;
};

}  // namespace noria
