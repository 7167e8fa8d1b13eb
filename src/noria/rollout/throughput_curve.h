#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "noria/base/time.h"

namespace noria::rollout {

// A request that was answered.
struct TimedRequest {
  std::int64_t tokens = 0;
  Seconds duration{};
  double concurrency = 0;  // The mean count of open requests while it was open.
};

// The fleet's tokens a second against the count of open requests.
//
// Counting the tokens that arrive in an interval does not measure that: lengths are long-tailed, and after a change
// of the limit the arrivals lag by a whole request. Each request is a measurement instead. If it got r tokens a second
// beside n - 1 others, the fleet made n * r.
class ThroughputCurve {
 public:
  void add(const TimedRequest& request);

  // The least concurrency that gives this share of the best throughput, once about twice as much has been measured.
  // Nothing while the curve still rises.
  std::optional<double> knee(double share) const;

 private:
  struct Level {
    std::int64_t requests = 0;
    double seconds = 0;
    double request_seconds = 0;
    double fleet_tokens = 0;

    double concurrency() const { return request_seconds / seconds; }
    double throughput() const { return fleet_tokens / seconds; }
    bool measured() const;
  };

  std::map<long, Level> levels_;  // Two for each doubling.
};

}  // namespace noria::rollout
