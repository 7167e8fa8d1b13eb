#pragma once

#include <map>
#include <optional>
#include <span>

#include "noria/rollout/attempts.h"
#include "noria/rollout/fleet_load.h"
#include "noria/rollout/meters.h"
#include "noria/rollout/throughput_curve.h"

namespace noria::rollout {

// Measures what happens between one batch and the next.
class IntervalMetrics {
 public:
  struct Counts {
    std::int64_t generated_tokens = 0;
    std::int64_t retries = 0;
    std::int64_t failed_samples = 0;
    std::int64_t stale_samples = 0;
    std::int64_t failed_scorings = 0;
  };
  // Why no request starts. It holds until the next report.
  struct Standstill {
    bool held_by_limit = false;
    bool held_by_staleness = false;
    bool backpressure = false;
    bool saturated = false;
  };

  explicit IntervalMetrics(Version first) : lag_(first) {}

  Counts& counts() { return counts_; }
  // The first call starts the first interval.
  void observe_versions(Version trainer, Version served, Seconds now);
  void observe_replicas(std::span<const ReplicaLoad> replicas, Seconds now);
  void observe_open_requests(std::size_t count, Seconds now) { request_seconds_.set(count, now); }
  void observe_standstill(const Standstill& standstill, Seconds now);

  void start_timing(SampleKey key, Seconds now) { timings_[key] = {now, request_seconds_.total(now)}; }
  TimedRequest stop_timing(SampleKey key, std::int64_t tokens, Seconds now);
  void drop_timing(SampleKey key) { timings_.erase(key); }

  // Starts the next interval.
  metrics::Record take(Seconds now);

 private:
  struct Timing {
    Seconds since{};
    double request_seconds_before = 0;
  };

  std::optional<Seconds> start_;
  Counts counts_;
  std::map<SampleKey, Timing> timings_;
  Integral request_seconds_;
  Integral backpressure_;
  Integral held_by_limit_;
  Integral held_by_staleness_;
  Integral saturated_;
  VersionLag lag_;
  ReplicaMetrics replicas_;
};

}  // namespace noria::rollout
