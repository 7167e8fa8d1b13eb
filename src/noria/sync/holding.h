#pragma once

#include "noria/sync/shard_layout.h"
#include "noria/weights/tiles.h"

namespace noria {

// Tensors in memory that are a run's tensors whole, or a box of each of some. Both must outlive it.
struct Holding {
  const Weights& weights;
  const Boxes* boxes = nullptr;

  // Throws BadInput that names a tensor which is not as the layout has it.
  void check_fits(const ShardLayout& layout) const;
  // Throws BadInput unless all of the cell is here.
  Tiles tiles_of(const ShardLayout::Cell& cell) const;
};

}  // namespace noria
