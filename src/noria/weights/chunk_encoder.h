#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "noria/weights/weights.h"

namespace noria {

// Gives the old content of the block that starts `offset` bytes into a chunk and is as long as `scratch`: either where
// it lies, or written to `scratch`.
using OldBlock = std::function<Bytes(std::size_t offset, MutableBytes scratch)>;

struct EncodedChunk {
  std::uint32_t changed_words = 0;
  std::uint32_t changed_elements = 0;
  // As long as the chunk if it is the new content as it is, and shorter otherwise.
  std::string payload;
  Hash old_hash;
  Hash new_hash;
};

EncodedChunk encode_chunk(const OldBlock& old_block, const Chunk& now);

}  // namespace noria
