#pragma once

#include <optional>
#include <vector>

#include "noria/rollout/live_groups.h"
#include "noria/rollout/schedule.h"

namespace noria::rollout {

// Decides which groups are trained and which go stale. A batch takes the oldest ready groups. It waits for a slow group
// that would otherwise lose its last place, unless dropping that group keeps the loss under 1% of the tokens generated.
class Batcher {
 public:
  struct Choice {
    std::vector<GroupId> trained{};
    std::vector<GroupId> stale{};
  };

  // They must outlive this object.
  Batcher(const Options& options, const Schedule& schedule, const LiveGroups& groups)
      : options_(options), schedule_(schedule), groups_(groups) {}

  bool enough_ready() const { return groups_.count(LiveGroup::Stage::kReady) >= options_.groups_per_step; }
  // The next batch, or nothing if the trainer must wait. `generated` counts the tokens since this object was made.
  std::optional<Choice> choose(std::int64_t generated) const;
  // None, unless the trainer has moved sooner or further than weight_sync_steps says.
  std::vector<GroupId> without_a_place() const;
  void dropped(const LiveGroup& group) { lost_ += cost_of_dropping(group); }

 private:
  // Its tokens, and the most that its unfinished samples can have generated.
  std::int64_t cost_of_dropping(const LiveGroup& group) const {
    return group.tokens() + std::int64_t{group.unfinished} * options_.max_completion_length;
  }

  const Options& options_;
  const Schedule& schedule_;
  const LiveGroups& groups_;
  std::int64_t lost_ = 0;
};

}  // namespace noria::rollout
