#pragma once

#include <cstdint>
#include <optional>

#include "noria/rollout/fleet_load.h"
#include "noria/rollout/options.h"
#include "noria/rollout/throughput_curve.h"

namespace noria::rollout {

// How many requests may be open. Unless max_inflight_tasks fixes that, it is what keeps the replicas busy and no more,
// since a request that waits on a replica only gets older. How much work there is to send is Lookahead's decision.
//
// It moves once a round, which lasts until enough requests have been answered to show the last move. It grows if it
// held requests back while the replicas had room, and shrinks if they queued, their caches were full, or half the
// requests gave the same throughput. It scales at once with the number of replicas.
class InflightLimit {
 public:
  static constexpr int kMost = 1 << 16;

  // It never exceeds `sockets`, even if max_inflight_tasks does.
  explicit InflightLimit(const Options& options, int sockets = kMost);

  // For training, where more requests than the staleness budget or the queue has places for can never be open.
  int value() const;
  // What the fleet can take, whatever the requests are for.
  int for_fleet() const;

  void held_back() { round_.held_back = true; }
  void answered(const TimedRequest& request, Seconds now);
  void observe(const FleetLoad& load, std::size_t open_requests);

  // Whether there is evidence that more requests than these would not give more tokens a second.
  bool saturated(std::size_t open_requests) const;

 private:
  struct Round {
    std::int64_t answered = 0;
    bool held_back = false;
    int readings = 0;
    // Of the readings taken at the limit, since the others say nothing about it.
    Tally running{};
    Tally surplus{};
    Tally kv_cache_usage{};
  };

  bool blind() const { return std::isnan(load_.running); }
  void end_round();
  void forget_curve();
  double ceiling_by_throughput() const;
  double follow_load(const Round& round) const;

  const bool fixed_;
  const int sockets_;
  const double budget_;
  double limit_;
  Round round_;
  FleetLoad load_;
  ThroughputCurve curve_;
  int curve_rounds_ = 0;
  // Over the last few rounds, idle time included.
  double recent_tokens_ = 0;
  Seconds recent_time_{};
  std::optional<Seconds> last_answer_;
  double saturating_requests_ = INFINITY;
};

}  // namespace noria::rollout
