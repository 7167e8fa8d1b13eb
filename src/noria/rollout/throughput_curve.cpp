#include "noria/rollout/throughput_curve.h"

#include <algorithm>
#include <cmath>
#include <vector>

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

double ThroughputCurve::best() const {
  double best = 0;
  for (const auto& [index, level] : levels_) best = std::max(best, level.measured() ? level.throughput() : 0);
  return best;
}

std::optional<ThroughputCurve::Plateau> ThroughputCurve::plateau(double share) const {
  std::vector<Level> measured;
  for (const auto& [index, level] : levels_) {
    if (level.measured()) measured.push_back(level);
  }
  if (measured.empty()) return std::nullopt;
  const double enough = share * best();
  const auto good = [&](const Level& level) { return level.throughput() >= enough; };
  const double first = std::ranges::find_if(measured, good)->concurrency();
  if (measured.back().concurrency() < kAboutTwice * first) return std::nullopt;
  return Plateau{first, std::find_if(measured.rbegin(), measured.rend(), good)->concurrency(),
                 measured.front().concurrency() > 0.8 * first};
}

}  // namespace noria::rollout
