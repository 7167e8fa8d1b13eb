#include "noria/rollout/batch_metrics.h"

#include <algorithm>

#include "noria/rollout/tally.h"

namespace noria::rollout {
namespace {

bool has_signal(const LiveGroup& group) {
  return std::ranges::any_of(group.samples, [](const Sample& sample) { return sample.advantage != 0; });
}

}  // namespace

metrics::Record batch_metrics(std::span<const LiveGroup> groups, const Ledger& ledger, Version trainer, Seconds now) {
  std::map<std::string, Tally> means;
  Tally length;
  Tally staleness;
  Tally request;
  for (const LiveGroup& group : groups) {
    means["reward_std"].add(group.reward_std);
    means["frac_zero_std_groups"].add(has_signal(group) ? 0 : 1);
    request.add(group.slowest_request.count());
    means["rollout/duration_s"].add((group.generated_at - group.admitted_at).count());
    means["rollout/score_wait_s"].add((group.taken_for_scoring_at - group.generated_at).count());
    means["rollout/score_s"].add((group.ready_at - group.taken_for_scoring_at).count());
    means["sample/time_in_queue_s"].add((now - group.ready_at).count());
    for (const auto& [name, value] : group.metrics) means[name].add(value);
    for (const auto& [function, rewards] : group.rewards_by_function) {
      for (const double reward : rewards) means["rewards/" + function].add(reward);
    }
    for (const Sample& sample : group.samples) {
      means["reward"].add(sample.reward);
      means["completions/clipped_ratio"].add(sample.truncated ? 1 : 0);
      length.add(sample.tokens.size());
      staleness.add(trainer - std::ranges::min(sample.versions));
    }
  }

  metrics::Record record{{"completions/mean_length", length.mean()},  {"completions/min_length", length.min()},
                         {"completions/max_length", length.max()},    {"rollout/request_max_s", request.max()},
                         {"sample/staleness_mean", staleness.mean()}, {"sample/staleness_max", staleness.max()}};
  record.merge(ledger.record());
  for (const auto& [name, tally] : means) record[name] = tally.mean();
  return record;
}

}  // namespace noria::rollout
