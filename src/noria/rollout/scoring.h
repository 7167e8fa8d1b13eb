#pragma once

#include <optional>

#include "noria/rollout/live_groups.h"
#include "noria/rollout/options.h"

namespace noria::rollout {

// Takes groups from their last token, by way of the caller's rewards, to their advantages.
class Scoring {
 public:
  // Both must outlive this object.
  Scoring(const Options& options, LiveGroups& groups) : options_(options), groups_(groups) {}

  // For a group that has finished generating, and of which at least one sample is left.
  void enqueue(LiveGroup& group, Seconds now);
  std::optional<UnscoredGroup> take(Seconds now);
  // Null if the group has been dropped meanwhile. Throws BadInput if it was not taken.
  LiveGroup* taken(GroupId id);
  // Makes the group ready. Throws BadInput for a wrong count or an infinite reward.
  void score(LiveGroup& group, Scores scores, Seconds now);

  // What the loss may see of a scored group.
  Group for_training(LiveGroup group) const;

 private:
  bool masked(const Sample& sample) const { return options_.mask_truncated_completions && sample.truncated; }

  const Options& options_;
  LiveGroups& groups_;
};

}  // namespace noria::rollout
