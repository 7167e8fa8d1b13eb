#pragma once

#include "noria/sync/chain.h"

namespace noria {

// Keeps one serving worker's part of a sharded run's weights, and fetches only that. It has no thread: the workers of
// a replica agree on a version, each stages it, and none commits before all have. Use it from one thread at a time.
class ShardFollower {
 public:
  struct Staged {
    VersionId id;
    // What was fetched from the bucket for it.
    std::uint64_t bytes = 0;
    Patch patch;
  };

  // `base_folder` may be empty. It is needed for weights that are no version's, while the run has no anchor.
  ShardFollower(const std::shared_ptr<Bucket>& bucket, std::filesystem::path base_folder);

  // Each tensor has the values of its box. They must outlive this object or the next call, and change only through it.
  void hold(const std::vector<MutableTensorView>& tensors, Boxes boxes);
  std::optional<Version> newest();
  // Valid until the next call of this.
  const ShardLayout& layout_of(Version version);

  // Fetches, decodes and verifies a version in place of any other that is staged. It only reads the weights. Throws
  // NotFound, Corrupt or Retryable if a later try may succeed, and BadInput for another model, run or split.
  const Staged& stage(Version version);
  // Writes what is staged. Nobody may read the weights meanwhile. The result is valid until the next stage().
  const Staged& commit();
  // Any thread may call it. Requests to the network then fail, and so do all later ones.
  void stop() { stop_.request_stop(); }

 private:
  const Manifest& find(Version version);

  std::stop_source stop_;
  const std::shared_ptr<Bucket> bucket_;
  const std::filesystem::path base_folder_;
  Catalog catalog_;
  std::optional<std::pair<Hash, ShardLayout>> layout_;

  std::optional<LiveWeights> live_;
  Boxes boxes_;
  Selector selector_;
  // Of the whole version that the weights are part of, if that is known.
  std::optional<Hash> held_;
  std::optional<Staged> staged_;
  // Versions that may still be taken without a listing.
  int shortcuts_ = 0;
};

}  // namespace noria
