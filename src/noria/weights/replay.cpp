#include "noria/weights/replay.h"

#include "noria/base/error.h"
#include "noria/base/parallel.h"

namespace noria {

ChunkReplay::ChunkReplay(const Chunk& start, std::size_t chunk, std::span<const Delta> deltas) : rest_(start.data) {
  for (const Delta& delta : deltas) {
    const ChunkCode& code = delta.chunks()[chunk];
    if (code.changed_words > 0) {
      decoders_.emplace_back(start, code.changed_words, code.payload, delta.header().format_version);
    }
  }
}

Bytes ChunkReplay::next() {
  Bytes block = slice(rest_, 0, kBlockBytes);
  rest_ = rest_.subspan(block.size());
  changed_words_.emplace();
  if (!decoders_.empty() && !block.empty()) {
    const MutableBytes copy(block_.data(), block.size());
    std::memcpy(copy.data(), block.data(), block.size());
    for (ChunkDecoder& decoder : decoders_) changed_words_ = decoder.decode(copy, scratch_, rest_.data());
    if (decoders_.size() > 1) changed_words_.reset();
    block = copy;
  }
  hasher_.update(block);
  return block;
}

Hash replay_chunk(const Weights& start, std::size_t chunk, std::span<const Delta> deltas, const ByteSink& sink) {
  ChunkReplay replay(start.chunks()[chunk], chunk, deltas);
  for (Bytes block = replay.next(); !block.empty(); block = replay.next()) sink(block);
  return replay.hash();
}

void Replay::check(std::span<const Hash> chunk_hashes) const {
  if (const Hash result = weights_hash(target.layout_hash(), chunk_hashes); result != expected) {
    throw Corrupt("the decoded weights have the hash {}, not {}", result.hex(), expected.hex());
  }
}

void Replay::overwrite() const {
  for (const Delta& delta : deltas) delta.check_fits(target);
  std::vector<Hash> hashes(target.parts().size());
  parallel_for(hashes.size(), [&](std::size_t i) {
    const Tile& tile = *target.parts()[i].tile;
    std::size_t offset = target.parts()[i].offset;
    std::vector<std::byte> buffer;
    ChunkReplay replay(source().chunk(i, buffer), i, deltas);
    for (Bytes block = replay.next(); !block.empty(); offset += block.size(), block = replay.next()) {
      if (start != nullptr || !replay.changed_words() || !replay.changed_words()->empty()) {
        tile.strides.write(LiveWeights::writable(tile.holder->data), offset, block);
      }
    }
    hashes[i] = replay.hash();
  });
  check(hashes);
}

}  // namespace noria
