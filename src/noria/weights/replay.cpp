#include "noria/weights/replay.h"

namespace noria {

ChunkReplay::ChunkReplay(const Weights& start, std::size_t chunk, std::span<const Delta> deltas)
    : rest_(start.chunks()[chunk].data) {
  for (const Delta& delta : deltas) {
    const ChunkCode& code = delta.chunks()[chunk];
    if (code.changed_words > 0) decoders_.emplace_back(start.chunks()[chunk], code.changed_words, code.payload);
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
  ChunkReplay replay(start, chunk, deltas);
  for (Bytes block = replay.next(); !block.empty(); block = replay.next()) sink(block);
  return replay.hash();
}

}  // namespace noria
