#include "noria/router/balancer.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace noria::router {
namespace {

// A surplus counts as at most a quarter of a group of load, so that a fast replica still gets more than its share.
constexpr double kMaxSurplusGroups = 4;
constexpr double kSurplusWeight = 0.25 / kMaxSurplusGroups;
constexpr double kNextTurnOverload = 1.25;

}  // namespace

Balancer::Balancer(std::size_t replicas, std::size_t imbalance, std::size_t max_tracked_prompts)
    : imbalance_(imbalance), loads_(replicas), index_(max_tracked_prompts) {}

void Balancer::add(std::size_t replica) {
  loads_.resize(std::max(loads_.size(), replica + 1));
  loads_[replica] = {};
}

Balancer::Ticket Balancer::acquire(const RoutingKey& key, std::span<const std::size_t> candidates) {
  // A replica's cached prefixes serve one model at one version.
  const std::hash<std::string> hash;
  const std::uint64_t scope = hash(key.model) + 31 * hash(key.cache_salt) + static_cast<std::uint64_t>(key.min_version);
  const PrefixIndex::Match match = index_.find(scope, key.prompt);
  PrefixIndex::Placement* const earlier = match.placement;
  const bool stays = earlier != nullptr && may_stay(match, candidates);
  ++(stays ? counts_.affinity : earlier != nullptr ? counts_.spilled : counts_.unmatched);

  PrefixIndex::Placement placement = stays && match.exact ? *earlier
                                                          : place(stays ? earlier->replica : least_loaded(candidates),
                                                                  match.next_turn ? 1 : imbalance_);
  ++placement.requests;
  if (match.exact || (earlier != nullptr && !stays && !match.next_turn)) *earlier = placement;
  if (!match.exact) index_.insert(scope, key.prompt, placement);

  Load& load = loads_[placement.replica];
  ++load.inflight;
  ++load.routed;
  if (const auto rest = expected_by_placement_.find(placement.id);
      rest != expected_by_placement_.end() && rest->second > 0) {
    --rest->second;
    --load.expected;
  }
  count_share(placement.replica, candidates);
  return {.replica = placement.replica, .placement = placement.id, .prompt = match.hash};
}

void Balancer::release(const Ticket& ticket) {
  Load& load = loads_[ticket.replica];
  --load.inflight;
  if (const auto rest = expected_by_placement_.extract(ticket.placement)) {
    load.expected -= rest.mapped();
    index_.mark_answered(ticket.prompt);
  }
}

bool Balancer::may_stay(const PrefixIndex::Match& match, std::span<const std::size_t> candidates) const {
  const std::size_t home = match.placement->replica;
  if (std::ranges::count(candidates, home) == 0) return false;
  if (match.exact && match.placement->requests % imbalance_ != 0) return true;
  if (match.next_turn) {
    double mean = 0;
    for (const std::size_t replica : candidates) mean += static_cast<double>(loads_[replica].inflight);
    mean /= static_cast<double>(candidates.size());
    if (static_cast<double>(loads_[home].inflight) < kNextTurnOverload * mean + static_cast<double>(imbalance_))
      return true;
  }
  return std::ranges::all_of(
      candidates, [&](std::size_t other) { return loads_[home].inflight < loads_[other].inflight + imbalance_; });
}

std::size_t Balancer::least_loaded(std::span<const std::size_t> candidates) {
  const std::size_t chosen = std::ranges::min(candidates, {}, [&](std::size_t replica) {
    const Load& load = loads_[replica];
    return std::pair(static_cast<double>(load.inflight + load.expected) + kSurplusWeight * load.surplus,
                     (replica + loads_.size() - next_in_turn_) % loads_.size());
  });
  next_in_turn_ = (chosen + 1) % loads_.size();
  return chosen;
}

void Balancer::count_share(std::size_t replica, std::span<const std::size_t> candidates) {
  const double most = kMaxSurplusGroups * static_cast<double>(imbalance_);
  const double share = 1 / static_cast<double>(candidates.size());
  for (const std::size_t other : candidates)
    loads_[other].surplus = std::clamp(loads_[other].surplus + (other == replica ? 1 : 0) - share, -most, most);
}

PrefixIndex::Placement Balancer::place(std::size_t replica, std::size_t expected) {
  expected_by_placement_[++last_placement_] = expected;
  loads_[replica].expected += expected;
  return {.replica = replica, .id = last_placement_};
}

}  // namespace noria::router
