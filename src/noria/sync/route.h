#pragma once

#include <filesystem>
#include <functional>

#include "noria/store/bucket.h"
#include "noria/sync/holding.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/delta.h"
#include "noria/weights/patch.h"
#include "noria/weights/replay.h"

// Fetching what a manifest names, and applying it. An unsharded version is one cell, which has all of the weights.
namespace noria {

// Finds the local folder of a base model from the name in a manifest, or throws.
using BaseResolver = std::function<std::filesystem::path(const std::string& model)>;

// The cells of a sharded run that one reader needs.
struct Selection {
  Hash layout_hash;
  ShardLayout layout;
  std::vector<ShardLayout::Cell> cells;
  bool is_partial = false;

  // What the cells hold in a version with this layout. Throws Corrupt if one has no section.
  std::vector<Hash> hashes_in(const Manifest& manifest) const;
};

// Fetches a layout once for as long as the run keeps it.
class Selector {
 public:
  // Without boxes, it selects every cell.
  explicit Selector(std::optional<Boxes> wanted = {}) : wanted_(std::move(wanted)) {}
  // Null for an unsharded version. Throws NotFound or Corrupt, and BadInput if the boxes are not in the layout.
  std::shared_ptr<const Selection> select(Bucket& bucket, const Manifest& manifest);

 private:
  std::optional<Boxes> wanted_;
  std::shared_ptr<const Selection> last_;
};

ShardLayout fetch_layout(Bucket& bucket, const Hash& layout);

// The mapped and verified weights of an anchor or of the base model.
struct StartingPoint {
  std::vector<std::shared_ptr<const void>> owners;
  // Absent for a sharded anchor.
  std::shared_ptr<const Weights> whole;
  std::vector<Tiles> cells;
  // Its config and tokenizer, unless only a part of the weights was asked for.
  Files model_files{};
};

// These throw NotFound or Corrupt, and BadInput for the wrong base model. Large objects go to scratch files.
StartingPoint fetch_starting_point(Bucket& bucket, const Manifest& manifest, const Selection* selection,
                                   const BaseResolver& resolve_base);
// One for each cell.
std::vector<Delta> fetch_deltas(Bucket& bucket, const Manifest& manifest, const Selection* selection);

// All that it takes to rebuild a version.
struct Route {
  // Null if the version is unsharded.
  std::shared_ptr<const Selection> selection;
  // Absent if the deltas start from the caller's own weights.
  std::optional<StartingPoint> start;
  // For each cell: its deltas, oldest first, and the hash of their result. Empty if there is nothing to do.
  std::vector<std::vector<Delta>> deltas;
  std::vector<Hash> results;
  // Of the objects and sections.
  std::uint64_t bytes = 0;

  // These take the manifests in order, with what was fetched for each.
  void begin_at(const Manifest& manifest, StartingPoint point);
  void append(const Manifest& manifest, const std::vector<Delta>& step);

  // Throws BadInput if these are another model's tensors. The result points into both.
  std::vector<Replay> replays_on(const Holding& live) const;
  // Of the whole model. It needs a start.
  std::vector<TensorSpec> specs() const;
};

}  // namespace noria
