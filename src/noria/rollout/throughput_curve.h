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

  double best() const;  // 0 until something has been measured.

  // The concurrencies that give a share of the best throughput.
  struct Plateau {
    double first = 0;
    double last = 0;
    bool may_start_lower = false;  // Nothing well below it has been measured.
  };
  // Nothing until about twice the first has been measured, since the curve may still rise.
  std::optional<Plateau> plateau(double share) const;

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
