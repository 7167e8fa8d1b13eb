#pragma once

#include <set>

#include "noria/sync/catalog.h"

namespace noria {

// Deletes the versions that a run no longer keeps. Not thread-safe.
class Pruner {
 public:
  // With `keep_versions` 0 it does nothing.
  Pruner(std::shared_ptr<Bucket> bucket, std::size_t keep_versions)
      : catalog_(std::move(bucket)), keep_versions_(keep_versions) {}

  // Says what this publisher has written, which then takes no request to find.
  void add(const Manifest& manifest);
  // Says that an anchor has been read back. Until then, nothing is deleted on the strength of this publisher's own.
  void vouch_for(const Manifest& anchor);
  // What fails is tried again by the next call.
  void prune();
  Version pruned_below() const { return pruned_below_; }

 private:
  bool can_start_from(const Manifest& manifest) const;
  Version oldest_needed();

  Catalog catalog_;
  const std::size_t keep_versions_;
  std::string own_tag_;
  std::set<Version> sound_anchors_;
  std::set<std::string> objects_;
  std::size_t rounds_ = 0;
  Version pruned_below_ = 0;
};

}  // namespace noria
