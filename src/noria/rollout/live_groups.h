#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <ranges>
#include <set>

#include "noria/rollout/live_group.h"

namespace noria::rollout {

// The groups between admission and their batch, by id and by stage. Ids rise and are never used again.
class LiveGroups {
 public:
  using Stage = LiveGroup::Stage;

  // Gives the group its id.
  LiveGroup& add(LiveGroup group) {
    group.id = next_id_++;
    ids(group.stage).insert(group.id);
    return groups_[next_id_ - 1] = std::move(group);
  }
  void move_to(Stage stage, LiveGroup& group) {
    ids(stage).insert(ids(group.stage).extract(group.id));
    group.stage = stage;
  }
  LiveGroup remove(GroupId id) {
    ids(at(id).stage).erase(id);
    return std::move(groups_.extract(id).mapped());
  }

  LiveGroup& at(GroupId id) { return groups_.at(id); }
  bool was_removed(GroupId id) const { return id >= 0 && id < next_id_ && !groups_.contains(id); }
  const std::set<GroupId>& in(Stage stage) const { return by_stage_.at(static_cast<std::size_t>(stage)); }
  std::int64_t count(Stage stage) const { return std::ssize(in(stage)); }
  std::int64_t size() const { return std::ssize(groups_); }
  auto all() const { return std::views::values(groups_); }

 private:
  std::set<GroupId>& ids(Stage stage) { return by_stage_.at(static_cast<std::size_t>(stage)); }

  std::map<GroupId, LiveGroup> groups_;
  std::array<std::set<GroupId>, static_cast<std::size_t>(Stage::kReady) + 1> by_stage_;
  GroupId next_id_ = 0;
};

}  // namespace noria::rollout
