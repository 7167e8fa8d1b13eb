#include "noria/run/step_metrics.h"

namespace noria::run {

void add_step_metrics(metrics::Record& record, std::span<const rollout::Group> groups, double step_s) {
  double samples = 0;
  for (const rollout::Group& group : groups) samples += static_cast<double>(group.samples.size());
  record["batch/groups_per_step"] = static_cast<double>(groups.size());
  record["batch/samples_per_step"] = samples;

  double other_s = record["perf/step_s"] = step_s;
  for (const char* stage :
       {"perf/rollout_wait_s", "perf/fwd_bwd_s", "perf/checkpoint_s", "perf/optimizer_s", "perf/weight_sync_s"}) {
    if (record.contains(stage)) other_s -= record.at(stage);
  }
  record["perf/other_s"] = other_s;

  const double forwarded = record.at("batch/forwarded_tokens_per_step");
  record["perf/forwarded_tok_s_fwd_bwd"] = forwarded / record.at("perf/fwd_bwd_s");
  record["perf/forwarded_tok_s_wall_clock"] = forwarded / step_s;
  record["perf/trained_tok_s_wall_clock"] = record.at("batch/trained_tokens_per_step") / step_s;
}

}  // namespace noria::run
