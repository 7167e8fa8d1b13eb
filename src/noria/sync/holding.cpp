#include "noria/sync/holding.h"

#include "noria/base/error.h"

namespace noria {

void Holding::check_fits(const ShardLayout& layout) const {
  for (const TensorView& tensor : weights.tensors()) {
    const TensorSpec& published = layout.at(tensor.name);
    if (tensor.dtype != published.dtype || tensor.shape != (boxes ? boxes->at(tensor.name).size : published.shape)) {
      throw BadInput("tensor {} is {} in the published weights but {} in this model", tensor.name, published.describe(),
                     tensor.describe());
    }
  }
  if (boxes != nullptr) return;
  for (const TensorSpec& published : layout.tensors()) {
    if (find_tensor(weights.tensors(), published.name) == nullptr) {
      throw BadInput("tensor {} is in the published weights but not in this model", published.name);
    }
  }
}

Tiles Holding::tiles_of(const ShardLayout::Cell& cell) const {
  std::vector<Tile> tiles;
  for (const auto& [tensor, box] : cell.boxes) {
    const TensorView* holder = find_tensor(weights.tensors(), tensor->name);
    const Box held = boxes != nullptr && holder != nullptr ? boxes->at(tensor->name) : Box::whole(tensor->shape);
    if (holder == nullptr || !held.contains(box)) {
      throw BadInput(
          "the publisher's serving_split does not fit this follower, which holds {} of tensor {} and would have to "
          "decode {} of it",
          holder != nullptr ? held.describe() : "nothing", tensor->name, box.describe());
    }
    tiles.push_back({holder, box.size, Strides(held, box, dtype_bits(tensor->dtype) / 8)});
  }
  return Tiles(std::move(tiles));
}

}  // namespace noria
