#include "noria/router/balancer.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace noria::router {

Balancer::Balancer(std::size_t replicas, std::size_t imbalance, std::size_t max_tracked_prompts)
    : imbalance_(imbalance), loads_(replicas), index_(max_tracked_prompts) {}

Balancer::Ticket Balancer::acquire(const RoutingKey& key, std::span<const std::size_t> candidates) {
  // A replica's cached prefixes serve one model at one version.
  const std::uint64_t scope = std::hash<std::string>()(key.model) + static_cast<std::uint64_t>(key.min_version);
  const PrefixIndex::Match match = index_.find(scope, key.prompt);
  PrefixIndex::Placement* const earlier = match.placement;
  const bool stays = earlier != nullptr && may_stay(match, candidates);
  ++(stays ? counts_.affinity : earlier != nullptr ? counts_.spilled : counts_.unmatched);

  PrefixIndex::Placement placement =
      stays && match.exact ? *earlier : place(stays ? earlier->replica : least_loaded(candidates));
  ++placement.requests;
  if (match.exact || (earlier != nullptr && !stays)) *earlier = placement;
  if (!match.exact) index_.insert(scope, key.prompt, placement);

  Load& load = loads_[placement.replica];
  ++load.inflight;
  ++load.routed;
  if (const auto rest = expected_by_placement_.find(placement.id);
      rest != expected_by_placement_.end() && rest->second > 0) {
    --rest->second;
    --load.expected;
  }
  return {.replica = placement.replica, .placement = placement.id};
}

void Balancer::release(const Ticket& ticket) {
  Load& load = loads_[ticket.replica];
  --load.inflight;
  if (const auto rest = expected_by_placement_.extract(ticket.placement)) load.expected -= rest.mapped();
}

bool Balancer::may_stay(const PrefixIndex::Match& match, std::span<const std::size_t> candidates) const {
  const std::size_t home = match.placement->replica;
  if (std::ranges::count(candidates, home) == 0) return false;
  if (match.exact && match.placement->requests % imbalance_ != 0) return true;
  return std::ranges::all_of(
      candidates, [&](std::size_t other) { return loads_[home].inflight < loads_[other].inflight + imbalance_; });
}

std::size_t Balancer::least_loaded(std::span<const std::size_t> candidates) {
  const std::size_t chosen = std::ranges::min(candidates, {}, [&](std::size_t replica) {
    return std::pair(loads_[replica].inflight + loads_[replica].expected,
                     (replica + loads_.size() - next_in_turn_) % loads_.size());
  });
  next_in_turn_ = (chosen + 1) % loads_.size();
  return chosen;
}

PrefixIndex::Placement Balancer::place(std::size_t replica) {
  expected_by_placement_[++last_placement_] = imbalance_;
  loads_[replica].expected += imbalance_;
  return {.replica = replica, .id = last_placement_};
}

}  // namespace noria::router
