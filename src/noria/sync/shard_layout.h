#pragma once

#include <map>
#include <memory>
#include <set>

#include "noria/sync/manifest.h"
#include "noria/weights/box.h"

// Who holds what of a sharded run's tensors, on the trainer's side and on the serving side.
namespace noria {

// How `parts` serving workers hold a tensor: in equal slices along `dim`, or else all of it in worker `index`.
struct Cut {
  std::uint32_t parts = 1;
  std::optional<std::uint32_t> dim{};
  std::uint32_t index = 0;
  auto operator<=>(const Cut&) const = default;
};

// A box of each of some tensors, by name.
using Boxes = std::map<std::string, Box>;

class ShardLayout {
 public:
  struct Placement {
    Shape shape;
    // They cover the tensor once. Each is a rank and its box.
    std::map<std::uint32_t, Box> holders;
    Cut cut;
    auto operator<=>(const Placement&) const = default;
  };
  struct Tensor : TensorSpec {
    // Many tensors have the same.
    std::shared_ptr<const Placement> placement;
  };
  // What one rank holds of one share. It points into its layout.
  struct Cell {
    std::uint32_t rank = 0;
    Share share;
    // By name.
    std::vector<std::pair<const Tensor*, Box>> boxes;
  };
  struct Part {
    TensorSpec whole;
    Box box;
  };

  // From what each rank holds. A box that several hold goes to one of them. A tensor with no cut is in the share of
  // every worker. Throws BadInput that names a tensor which the ranks do not cover, or which cannot be cut so.
  static ShardLayout of(const std::vector<std::vector<Part>>& ranks, const std::map<std::string, Cut>& cuts);
  // Throws Corrupt, or BadInput for a newer format.
  static ShardLayout parse(std::string_view text, const std::string& origin);
  std::string serialize() const;

  std::uint32_t ranks() const { return ranks_; }
  // By name.
  const std::vector<Tensor>& tensors() const { return tensors_; }
  // Throws BadInput if there is none.
  const Tensor& at(const std::string& name) const;
  std::uint64_t bytes() const;

  // These are ordered by rank and share, as a manifest's sections are.
  std::vector<Cell> cells() const;
  std::vector<Cell> cells_of(std::uint32_t rank) const;
  // Of the shares that overlap these boxes. Throws BadInput for a box that is not in its tensor.
  std::vector<Cell> cells_for(const Boxes& wanted) const;
  // The least that a follower must hold to have these boxes: whole shares, and one box of each tensor.
  Boxes covering(const Boxes& wanted) const;

 private:
  std::set<Share> shares_in(const Boxes& wanted) const;
  std::vector<Cell> select(std::optional<std::uint32_t> rank, const std::set<Share>* shares) const;

  std::uint32_t ranks_ = 0;
  std::vector<Tensor> tensors_;
};

std::string layout_key(const Hash& layout);

}  // namespace noria
