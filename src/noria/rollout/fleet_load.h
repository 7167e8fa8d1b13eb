#pragma once

#include <cmath>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "noria/base/time.h"
#include "noria/metrics/record.h"
#include "noria/rollout/tally.h"

namespace noria::rollout {

// What the router knows of one replica that is up. A figure that it does not know is NaN.
struct ReplicaLoad {
  std::string url{};
  double inflight = NAN;
  double running = NAN;
  double waiting = NAN;
  double kv_cache_usage = NAN;
  double version = NAN;
  // Counters, which start again when the replica does.
  double prefix_cache_hits = NAN;
  double prefix_cache_queries = NAN;
  double generated_tokens = NAN;
  double sync_pause_s = NAN;
};

// The replicas that are up, from the body of GET /proxy/upstreams. Throws BadInput if it is not such a body.
std::vector<ReplicaLoad> parse_upstreams(std::string_view body);

// The whole fleet at one moment. Replicas that report nothing are taken to be like those that do.
struct FleetLoad {
  int replicas = 0;
  double running = NAN;
  double waiting = NAN;
  double kv_cache_usage = NAN;  // The mean.
  // The waiting requests if every queue were as short as those of the idlest tenth. The rest is only imbalance.
  double surplus = NAN;

  static FleetLoad of(std::span<const ReplicaLoad> replicas);
};

// Turns readings of the replicas into each batch's metrics. A replica keeps its number for the life of the process.
class ReplicaMetrics {
 public:
  void observe(std::span<const ReplicaLoad> replicas, Seconds now);
  // Gauges are means of the readings since the last call, or the newest reading if there was none.
  metrics::Record take();

 private:
  struct Known {
    std::size_t number = 0;
    ReplicaLoad last{};
    Seconds seen_at{};
  };

  std::map<std::string, Known> known_;
  metrics::Record newest_;
  std::map<std::string, Tally> gauges_;
  std::map<std::string, std::pair<double, double>> ratios_;
  std::map<std::size_t, double> pauses_;
};

}  // namespace noria::rollout
