#include "noria/rollout/interval_metrics.h"

#include <utility>

namespace noria::rollout {

void IntervalMetrics::observe_versions(Version trainer, Version served, Seconds now) {
  if (!start_) start_ = now;
  lag_.observe(trainer, served, now);
}

void IntervalMetrics::observe_replicas(std::span<const ReplicaLoad> replicas, Seconds now) {
  if (!replicas.empty()) replicas_.observe(replicas, now);
}

void IntervalMetrics::observe_standstill(const Standstill& standstill, Seconds now) {
  held_by_limit_.set(standstill.held_by_limit, now);
  held_by_staleness_.set(standstill.held_by_staleness, now);
  backpressure_.set(standstill.backpressure, now);
  saturated_.set(standstill.saturated, now);
}

TimedRequest IntervalMetrics::stop_timing(SampleKey key, std::int64_t tokens, Seconds now) {
  const Timing timing = timings_.extract(key).mapped();
  const Seconds duration = now - timing.since;
  return {tokens, duration, (request_seconds_.total(now) - timing.request_seconds_before) / duration.count()};
}

metrics::Record IntervalMetrics::take(Seconds now) {
  backpressure_.set(0, now);
  const Counts counts = std::exchange(counts_, {});
  const double elapsed = (now - *std::exchange(start_, now)).count();
  metrics::Record record = replicas_.take();
  record.insert({{"rollout/backpressure_s", backpressure_.take(now)},
                 {"rollout/generated_tok_s", counts.generated_tokens / elapsed},
                 {"rollout/inflight_mean", request_seconds_.take(now) / elapsed},
                 {"rollout/inflight_block_s", held_by_limit_.take(now)},
                 {"rollout/staleness_block_s", held_by_staleness_.take(now)},
                 {"rollout/saturated_s", saturated_.take(now)},
                 {"sync/lag_s", lag_.take()},
                 {"rollout/score_failed_total", counts.failed_scorings},
                 {"rollout/vllm_retry_total", counts.retries},
                 {"sample/dropped_failed_total", counts.failed_samples},
                 {"sample/dropped_stale_total", counts.stale_samples}});
  return record;
}

}  // namespace noria::rollout
