#include "noria/rollout/throughput_curve.h"

#include <algorithm>
#include <cmath>

namespace noria::rollout {
namespace {

constexpr double kFewestRequests = 32;
constexpr double kAboutTwice = 1.8;

}  // namespace

// The first requests to finish are the short ones, so a level needs a whole turnover.
bool ThroughputCurve::Level::measured() const { return requests >= std::max(kFewestRequests, concurrency()); }

void ThroughputCurve::add(const TimedRequest& request) {
  if (!(request.duration.count() > 0 && request.concurrency > 0)) return;
  Level& level = levels_[std::lround(2 * std::log2(request.concurrency))];
  ++level.requests;
  level.seconds += request.duration.count();
  level.request_seconds += request.concurrency * request.duration.count();
  level.fleet_tokens += request.concurrency * request.tokens;
}

std::optional<double> ThroughputCurve::knee(double share) const {
  double best = 0;
  double highest = 0;
  for (const auto& [index, level] : levels_) {
    if (!level.measured()) continue;
    best = std::max(best, level.throughput());
    highest = level.concurrency();
  }
  for (const auto& [index, level] : levels_) {
    if (level.measured() && level.throughput() >= share * best && kAboutTwice * level.concurrency() <= highest)
      return level.concurrency();
  }
  return std::nullopt;
}

}  // namespace noria::rollout
