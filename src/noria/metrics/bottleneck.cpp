#include "noria/metrics/bottleneck.h"

#include <algorithm>
#include <array>

namespace noria::metrics {
namespace {

using enum Bottleneck;

constexpr double kStarvedShare = 0.05;
// Noria keeps its queue short and now and then tries a shorter one, so a little waiting is by design.
constexpr double kStarvedShareByDesign = 0.1;
constexpr double kEmptyQueue = 0.25;
constexpr double kExplainedShare = 0.2;

bool drops_much(const Figures& f) {
  if (starved(f) != true) return f.dropped_share >= 2 * kWastedShare;
  return known(f.dropped_share) ? f.dropped_share >= kWastedShare : f.dropped >= 1;
}

// Samples go round a loop: a version is served, requests are answered, scored and trained. Only so many steps' worth
// may be in that loop at once, so its slowest part sets the pace.
Bottleneck slowest_in_loop(const Figures& f) {
  if (f.queue_sets_window) return kInflightCap;
  const double scoring = known_or(f.score + f.score_wait, 0);
  const double requests = known_or(f.slowest_request, 0);
  // With no staleness allowed the stages take turns, however quick each is.
  if (f.window_steps <= known_or(f.sync_steps, 1)) return kStaleness;
  if (f.lag > std::max(requests, scoring)) return kSync;
  return scoring > requests ? kReward : kStaleness;
}

// No limit is seen to bind, as while a run is still finding how far ahead to generate. The replicas are to blame only
// if samples spend their time there.
Bottleneck longest_stage(const Figures& f) {
  const double scoring = known_or(f.score, 0) + known_or(f.score_wait, 0);
  if (!f.explains_admission) {
    if (!(f.running + f.queued < 0.5)) return kGeneration;
    return scoring >= kExplainedShare * f.step ? kReward : kUnknown;
  }
  const double generating = known_or(f.duration, f.slowest_request);
  if (generating + scoring + f.lag < kExplainedShare * f.wait) return kUnknown;
  if (f.lag > generating && f.lag > scoring) return kSync;
  return scoring > generating ? kReward : kGeneration;
}

Bottleneck why_starved(const Figures& f) {
  if (rewards_pile_up(f)) return kReward;
  if (saturated(f)) return kGeneration;
  if (pinned(f) && !f.self_tuning) return kInflightCap;
  if (environment_is_slow(f)) return kReward;
  if (pinned(f)) return kGeneration;
  return f.staleness_share >= kBlockedShare ? slowest_in_loop(f) : longest_stage(f);
}

Bottleneck why_fed(const Figures& f) {
  // Generation that stands waiting has time to spare, however busy the replicas look.
  if (f.backpressure >= 0.1 * f.step) return kTrainer;
  if (f.explains_admission) {
    const bool at_capacity = f.saturated_share >= 0.85 || (!f.self_tuning && f.pinned_share >= 0.85);
    return at_capacity || f.wait >= kStarvedShare * f.step ? kBalanced : kTrainer;
  }
  if (f.queue_fill >= kFullQueue) return kTrainer;
  if (known(f.queue_fill)) return kBalanced;
  return f.backpressure < 0.1 * f.step && !(f.queue >= 2 * f.samples) ? kBalanced : kTrainer;
}

}  // namespace

std::string_view name(Bottleneck bottleneck) {
  constexpr std::array<std::string_view, 8> kNames{"trainer", "generation", "inflight_cap", "reward",
                                                   "sync",    "staleness",  "balanced",     "unknown"};
  return kNames.at(static_cast<std::size_t>(bottleneck));
}

std::optional<bool> starved(const Figures& f) {
  // Against the compute alone, so that a slow sync cannot hide the wait.
  const double share = f.wait / known_or(f.wait + f.compute, f.step);
  if (known(share)) {
    if (f.explains_admission) return share >= kStarvedShareByDesign;
    // Reading a full queue takes time too.
    return share >= (f.queue_fill >= kFullQueue ? 4 : 1) * kStarvedShare;
  }
  if (f.queue_fill >= kFullQueue || f.backpressure >= 0.1 * f.step || f.unexplained < kStarvedShare * f.step)
    return false;
  if (f.queue_fill <= kEmptyQueue || (!known(f.queue_fill) && f.unexplained >= 0.25 * f.step && known(f.inflight)))
    return true;
  return std::nullopt;
}

bool pinned(const Figures& f) { return f.pinned_share >= 0.5; }

bool saturated(const Figures& f) { return f.saturated_share >= 0.6; }

bool sync_blocks_trainer(const Figures& f) {
  const double work = known_or(f.compute, f.trainer() - f.sync);
  return f.sync >= 0.6 * work && !(f.wait > f.sync) && (f.sync_is_certain || starved(f) == false);
}

bool rewards_pile_up(const Figures& f) {
  if (f.score_block >= 0.1 * f.step) return true;
  // Scoring that is slow but has no queue runs many groups at once, and only adds delay.
  const double busy_share = f.groups * f.score / f.step;
  if (busy_share >= 0.75 && !(f.score_wait < 0.5 * f.score)) return true;
  if (f.explains_admission) return false;
  return known(f.score_wait) ? f.score_wait >= 0.5 * f.step && !(f.score_queue < 1) : f.score_queue >= 4;
}

bool environment_is_slow(const Figures& f) { return f.environment_share >= 0.5 && !(f.lag > f.environment); }

Bottleneck judge(const Figures& f) {
  if (sync_blocks_trainer(f)) return kSync;
  const std::optional<bool> waits = starved(f);
  if (drops_much(f) && !(waits == true && rewards_pile_up(f))) return kStaleness;
  if (!waits) return kUnknown;
  return *waits ? why_starved(f) : why_fed(f);
}

}  // namespace noria::metrics
