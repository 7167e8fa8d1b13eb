#include "noria/rollout/lookahead.h"

#include <algorithm>
#include <utility>

namespace noria::rollout {
namespace {

// Lengths are long-tailed, so a few steps with groups to spare say little.
constexpr int kCalmVisitsToShrink = 8;

}  // namespace

bool Lookahead::admits(std::int64_t live_groups, bool behind, Seconds now) {
  if (behind && now < await_version_until_) return false;
  held_back_ = held_back_ || live_groups >= limit_;
  return live_groups < limit_;
}

void Lookahead::record(const Visit& visit, Seconds now) {
  // Places open just after a sync, a moment before the new version is served. Spending part of the slack on waiting
  // for it makes the samples a whole version fresher.
  await_version_until_ = now + std::min(visit.slack, now - last_visit_) / 2;
  last_visit_ = now;

  const bool held_back = std::exchange(held_back_, false);
  // Nothing could have been ready for the first step.
  if (std::exchange(first_visit_, false)) return;
  if (visit.starved) {
    if (held_back) limit_ += std::max(batch_, limit_ / 2);
    calm_visits_ = 0;
    return;
  }
  least_spare_ = calm_visits_ == 0 ? visit.spare_groups : std::min(least_spare_, visit.spare_groups);
  if (++calm_visits_ < kCalmVisitsToShrink) return;
  limit_ = std::max(batch_, limit_ - (least_spare_ + 1) / 2);
  calm_visits_ = 0;
}

}  // namespace noria::rollout
