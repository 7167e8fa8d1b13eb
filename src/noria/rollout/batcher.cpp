#include "noria/rollout/batcher.h"

#include <algorithm>
#include <tuple>

namespace noria::rollout {
namespace {

using Ranking = std::vector<const LiveGroup*>;

constexpr double kStaleShare = 0.01;

Ranking oldest_first(const LiveGroups& groups) {
  Ranking order;
  order.reserve(groups.size());
  for (const LiveGroup& group : groups.all()) order.push_back(&group);
  std::ranges::sort(order, {},
                    [](const LiveGroup* group) { return std::tuple(group->version, !group->ready(), group->id); });
  return order;
}

// Gives out the places in the groups' order, and returns those that get none.
Ranking unplaced(const Ranking& groups, const Schedule& schedule) {
  Ranking losers;
  std::int64_t placed = 0;
  for (const LiveGroup* group : groups) {
    if (placed < schedule.places_for(group->version)) {
      ++placed;
    } else {
      losers.push_back(group);
    }
  }
  return losers;
}

std::vector<GroupId> ids_of(const Ranking& groups) {
  std::vector<GroupId> ids(groups.size());
  std::ranges::transform(groups, ids.begin(), &LiveGroup::id);
  return ids;
}

}  // namespace

std::optional<Batcher::Choice> Batcher::choose(std::int64_t generated) const {
  if (!enough_ready()) return std::nullopt;
  Ranking chosen;
  Ranking left;
  for (const LiveGroup* group : oldest_first(groups_))
    (group->ready() && std::ssize(chosen) < options_.groups_per_step ? chosen : left).push_back(group);
  Schedule afterwards = schedule_;
  afterwards.take_batch();
  const Ranking losers = unplaced(left, afterwards);

  std::int64_t loss = lost_;
  for (const LiveGroup* group : losers) loss += cost_of_dropping(*group);
  const bool too_costly = static_cast<double>(loss) > kStaleShare * static_cast<double>(generated);
  if (too_costly && !std::ranges::all_of(losers, &LiveGroup::ready)) return std::nullopt;
  return Choice{ids_of(chosen), ids_of(losers)};
}

std::vector<GroupId> Batcher::without_a_place() const { return ids_of(unplaced(oldest_first(groups_), schedule_)); }

}  // namespace noria::rollout
