#pragma once

#include <vector>

#include "noria/weights/box.h"
#include "noria/weights/weights.h"

namespace noria {

// A box in a tensor, which the codec treats as a tensor of the same name and of the box's shape.
struct Tile {
  const TensorView* holder = nullptr;
  Shape shape;
  Strides strides;
};

// What one delta is of: tiles of different tensors, cut into chunks and hashed as Weights of their shapes would be.
// Their holders must outlive it.
class Tiles {
 public:
  struct Part {
    const Tile* tile = nullptr;
    // Among the tile's own bytes.
    std::size_t offset = 0;
    std::size_t size = 0;
  };

  // Sorted by name.
  explicit Tiles(std::vector<Tile> tiles);
  // Each tensor whole.
  explicit Tiles(const Weights& weights);
  Tiles(Tiles&&) = default;
  Tiles& operator=(Tiles&&) = default;

  std::size_t size() const { return tiles_.size(); }
  std::uint64_t elements() const { return elements_; }
  std::uint64_t bytes() const { return bytes_; }
  const std::vector<Part>& parts() const { return parts_; }
  // The content of parts()[index], where it lies if it is in one piece, and else in the buffer.
  Chunk chunk(std::size_t index, std::vector<std::byte>& buffer) const;
  void stream(const ByteSink& sink) const;

  const Hash& layout_hash() const { return layout_hash_; }
  Hash hash() const;

 private:
  std::vector<Tile> tiles_;
  std::vector<Part> parts_;
  std::uint64_t elements_ = 0;
  std::uint64_t bytes_ = 0;
  Hash layout_hash_;
};

}  // namespace noria
