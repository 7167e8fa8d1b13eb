#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "noria/router/prefix_index.h"
#include "noria/router/routing_key.h"

namespace noria::router {

// Chooses a replica for each request and counts the load. It has no sockets and no clock.
//
// A prompt goes where it went before, unless that replica has `imbalance` or more open requests above the least
// loaded one. Then, or if it is new, it goes to the least loaded. A repeated prompt may move only after each
// `imbalance` requests, so that a group of that size stays whole however its requests interleave with others.
// For the same reason a new prompt counts as a whole group until one of its requests ends.
//
// A next turn has more to lose by moving, so it stays until its replica is also a quarter above the mean. Between
// replicas of nearly equal load, the one that has lately had less than its share is preferred.
class Balancer {
 public:
  struct Load {
    std::size_t inflight = 0;
    std::size_t expected = 0;  // The rest of the groups that have begun to arrive.
    std::size_t routed = 0;
    double surplus = 0;  // Recent requests beyond an equal share.
  };
  struct Ticket {
    std::size_t replica = 0;
    std::uint64_t placement = 0;
    std::uint64_t prompt = 0;
  };
  struct Counts {
    std::size_t affinity = 0;
    std::size_t spilled = 0;
    std::size_t unmatched = 0;
  };

  Balancer(std::size_t replicas, std::size_t imbalance, std::size_t max_tracked_prompts);

  // Gives an index to a new replica. An earlier one there must have no open requests.
  void add(std::size_t replica);

  // One of the candidates, which must not be empty. The request counts as its load until release().
  Ticket acquire(const RoutingKey& key, std::span<const std::size_t> candidates);
  void release(const Ticket& ticket);

  const std::vector<Load>& loads() const { return loads_; }
  const Counts& counts() const { return counts_; }
  std::size_t tracked_prompts() const { return index_.size(); }

 private:
  bool may_stay(const PrefixIndex::Match& match, std::span<const std::size_t> candidates) const;
  std::size_t least_loaded(std::span<const std::size_t> candidates);
  PrefixIndex::Placement place(std::size_t replica, std::size_t expected);
  void count_share(std::size_t replica, std::span<const std::size_t> candidates);

  std::size_t imbalance_;
  std::vector<Load> loads_;
  Counts counts_;
  PrefixIndex index_;
  std::size_t next_in_turn_ = 0;
  std::uint64_t last_placement_ = 0;
  std::unordered_map<std::uint64_t, std::size_t> expected_by_placement_;
};

}  // namespace noria::router
