#include "noria/weights/tiles.h"

#include "noria/base/parallel.h"

namespace noria {
namespace {

std::vector<Tile> whole_tiles(const Weights& weights) {
  std::vector<Tile> tiles;
  for (const TensorView& tensor : weights.tensors())
    tiles.push_back({&tensor, tensor.shape, Strides(tensor.data.size())});
  return tiles;
}

}  // namespace

Tiles::Tiles(std::vector<Tile> tiles) : tiles_(std::move(tiles)) {
  Hasher layout;
  for (const Tile& tile : tiles_) {
    const TensorSpec spec{tile.holder->name, tile.holder->dtype, tile.shape};
    add_to_layout_hash(layout, spec);
    elements_ += spec.elements();
    bytes_ += tile.strides.bytes();
    for (std::size_t offset = 0; offset < tile.strides.bytes(); offset += kChunkBytes) {
      parts_.push_back({&tile, offset, std::min(kChunkBytes, tile.strides.bytes() - offset)});
    }
  }
  layout_hash_ = layout.finish();
}

Tiles::Tiles(const Weights& weights) : Tiles(whole_tiles(weights)) {}

Chunk Tiles::chunk(std::size_t index, std::vector<std::byte>& buffer) const {
  const auto& [tile, offset, size] = parts_[index];
  Chunk chunk{static_cast<std::size_t>(tile - tiles_.data()), offset, tile->holder->dtype, {}};
  if (tile->strides.is_contiguous()) {
    chunk.data = tile->holder->data.subspan(tile->strides.place_of(offset), size);
  } else {
    buffer.resize(size);
    tile->strides.read(tile->holder->data, offset, buffer);
    chunk.data = buffer;
  }
  return chunk;
}

void Tiles::stream(const ByteSink& sink) const {
  std::vector<std::byte> buffer;
  for (std::size_t i = 0; i < parts_.size(); ++i) sink(chunk(i, buffer).data);
}

Hash Tiles::hash() const {
  std::vector<Hash> hashes(parts_.size());
  parallel_for(parts_.size(), [&](std::size_t i) {
    std::vector<std::byte> buffer;
    hashes[i] = hash_bytes(chunk(i, buffer).data);
  });
  return weights_hash(layout_hash_, hashes);
}

}  // namespace noria
