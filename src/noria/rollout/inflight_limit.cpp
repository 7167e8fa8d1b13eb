#include "noria/rollout/inflight_limit.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace noria::rollout {
namespace {

constexpr double kFirstPerReplica = 32;
constexpr double kLeastPerReplica = 2;
constexpr double kFewestAnswers = 16;

// Waiting requests for each running one. A short queue covers the router's imbalance and the refill of a free slot.
constexpr double kShortQueue = 0.08;
constexpr double kLongQueue = 0.25;
// Above this use of the KV cache, replicas preempt requests and compute them again.
constexpr double kFullCache = 0.97;
constexpr double kRoomyCache = 0.92;
constexpr double kBusyCache = 0.8;

constexpr double kFlatShare = 0.98;
constexpr double kSaturatedShare = 0.85;
constexpr double kBurstyShare = 0.75;
constexpr double kRecentDecay = 0.8;
// Completions change in length as the model learns, so the curve is measured again after this many rounds.
constexpr int kCurveLifetime = 64;

double samples_per_step(const Options& options) { return 1.0 * options.groups_per_step * options.num_generations; }

}  // namespace

InflightLimit::InflightLimit(const Options& options, int sockets)
    : fixed_(options.max_inflight_tasks != Options::kSelfTuning),
      sockets_(sockets),
      budget_(std::min<double>(std::min(options.queue_maxsize, sockets),
                               samples_per_step(options) * (options.max_staleness + 1.0) * options.weight_sync_steps)),
      limit_(fixed_ ? options.max_inflight_tasks : std::clamp(samples_per_step(options), kFirstPerReplica, 128.0)) {}

int InflightLimit::value() const {
  return fixed_ ? for_fleet() : static_cast<int>(std::min(std::ceil(limit_), budget_));
}

int InflightLimit::for_fleet() const { return static_cast<int>(std::min<double>(std::ceil(limit_), sockets_)); }

void InflightLimit::answered(const TimedRequest& request, Seconds now) {
  curve_.add(request);
  recent_tokens_ += request.tokens;
  recent_time_ += now - std::exchange(last_answer_, now).value_or(now);
  // The router's figures lag, so one reading may be from before the last change.
  const double turnovers = blind() ? 2 : 0.5;
  if (++round_.answered >= std::max(kFewestAnswers, turnovers * value()) && (blind() || round_.readings >= 2))
    end_round();
}

void InflightLimit::observe(const FleetLoad& load, std::size_t open_requests) {
  if (load.replicas == 0) {
    load_ = {.replicas = load_.replicas};
    return;
  }
  const int before = std::exchange(load_, load).replicas;
  if (load.replicas != before) {
    if (!fixed_) {
      limit_ = before == 0 ? std::max(limit_, kFirstPerReplica * load.replicas) : limit_ * load.replicas / before;
      limit_ = std::min<double>(limit_, kMost);
    }
    round_ = {};
    forget_curve();
    saturating_requests_ = INFINITY;
    return;
  }
  ++round_.readings;
  if (open_requests < 0.9 * value()) return;
  round_.running.add(load.running);
  round_.surplus.add(load.surplus);
  round_.kv_cache_usage.add(load.kv_cache_usage);
}

bool InflightLimit::saturated(std::size_t open_requests) const {
  if (open_requests == 0) return false;
  return load_.surplus >= 1 || load_.kv_cache_usage >= kBusyCache || open_requests >= saturating_requests_;
}

double InflightLimit::follow_load(const Round& round) const {
  const double queue = round.surplus.mean() / std::max(1.0, round.running.mean());
  const double cache = round.kv_cache_usage.mean();
  if (queue > kLongQueue) return std::max(value() - round.surplus.mean() * (1 - kShortQueue / queue), value() / 2.0);
  if (cache > kFullCache) return 0.93 * value();
  if (!round.held_back || queue > kShortQueue || cache > kRoomyCache || limit_ >= budget_) return limit_;
  const double growth = queue > kShortQueue / 4 ? 1.1 : 2;
  return limit_ * std::fmin(growth, kFullCache / cache);
}

double InflightLimit::ceiling_by_throughput() const {
  // The staleness budget lets work through in bursts. If the fleet has time between them, the last few percent of
  // throughput are worth less than finishing the oldest groups first, which the trainer needs first.
  if (const auto nearly = curve_.plateau(kSaturatedShare);
      nearly && recent_tokens_ < kBurstyShare * curve_.best() * recent_time_.count())
    return nearly->first;
  const auto plateau = curve_.plateau(kFlatShare);
  if (!plateau) return kMost;
  // With no report of the replicas' queues, only trying fewer requests shows how many are needed.
  if (blind() && plateau->may_start_lower) return plateau->first / 2;
  return std::min(2 * plateau->first, 1.2 * plateau->last);
}

void InflightLimit::end_round() {
  const Round round = std::exchange(round_, {});
  const auto saturation = curve_.plateau(kSaturatedShare);
  saturating_requests_ = saturation ? 0.9 * saturation->first : INFINITY;
  if (!fixed_) {
    const double least = kLeastPerReplica * std::max(1, load_.replicas);
    limit_ = std::max(std::min(follow_load(round), ceiling_by_throughput()), least);
  }
  recent_tokens_ *= kRecentDecay;
  recent_time_ *= kRecentDecay;
  if (++curve_rounds_ < kCurveLifetime) return;
  // A new curve starts low, or it would hold nothing to compare with and the limit would creep up.
  if (const auto plateau = curve_.plateau(kFlatShare); plateau && !fixed_)
    limit_ = std::min(limit_, std::max(plateau->first, limit_ / 2));
  forget_curve();
}

void InflightLimit::forget_curve() {
  curve_ = {};
  curve_rounds_ = 0;
}

}  // namespace noria::rollout
