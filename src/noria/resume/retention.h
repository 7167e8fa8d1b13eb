#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "noria/resume/checkpoints.h"

namespace noria::resume {

// The checkpoints that stay whatever their age, so that a run which diverges cannot push out its last good one.
// Rewards vouch for weights only after a delay. So the newest checkpoint that they have vouched for stays, and the one
// after it, which may be the last before the divergence. So does the one that this trainer resumed from.
class Retention {
 public:
  explicit Retention(const Snapshot* resumed = nullptr) {
    if (resumed == nullptr) return;
    resumed_ = resumed->id;
    lineage_ = resumed->progress.protected_checkpoints;
    lineage_.push_back(resumed->id);
  }

  // Of those before a new checkpoint, the ones to protect. The weights up to `sound_step` have been vouched for.
  std::vector<CheckpointId> protect(std::int64_t sound_step) const {
    const auto unproven = std::ranges::upper_bound(lineage_, sound_step, {}, &CheckpointId::step);
    return {unproven - (unproven == lineage_.begin() ? 0 : 1), unproven + (unproven == lineage_.end() ? 0 : 1)};
  }
  const std::optional<CheckpointId>& resumed() const { return resumed_; }

  void add(CheckpointId id) { lineage_.push_back(id); }
  // Forgets those that have been pruned.
  void keep_only(const std::vector<CheckpointId>& remaining) {
    std::erase_if(lineage_, [&](CheckpointId id) { return std::ranges::count(remaining, id) == 0; });
  }

 private:
  std::optional<CheckpointId> resumed_;
  // Those that lead to the present weights, oldest first.
  std::vector<CheckpointId> lineage_;
};

}  // namespace noria::resume
