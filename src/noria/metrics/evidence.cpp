#include "noria/metrics/evidence.h"

#include <fmt/core.h>

#include <algorithm>

namespace noria::metrics {
namespace {

using enum Bottleneck;

// The text, or nothing if any of its figures is not known.
template <class... Numbers>
std::string if_known(fmt::format_string<Numbers...> format, Numbers... numbers) {
  return (known(numbers) && ...) ? fmt::format(format, std::move(numbers)...) : std::string();
}

double percent(double share) { return 100 * std::clamp(share, 0.0, 1.0); }

std::string requests(const Figures& f) {
  if (!known(f.inflight)) return {};
  return fmt::format("{:.0f} requests are in flight", f.inflight) + if_known(", under a cap of {:.0f}", f.cap) +
         (f.self_tuning ? " that tunes itself" : "") + (f.cap_inferred ? " (inferred: the count never moves)" : "") +
         (pinned(f) && starved(f) != false ? if_known(", pinned there {:.0f}% of the time", percent(f.pinned_share))
                                           : "") +
         ".";
}

std::string staleness(const Figures& f, const Figures& early, const Setup& setup) {
  if (!known(f.staleness)) return {};
  const bool rose = f.staleness >= early.staleness + 0.25;
  const bool waits_in_queue = f.queue_fill >= kFullQueue && f.staleness >= 1;
  return fmt::format("Mean staleness is {:.1f} versions", f.staleness) +
         (rose ? fmt::format(", up from {:.1f}", early.staleness) : "") +
         if_known(" (max_staleness is {:.0f})", setup.max_staleness) +
         (waits_in_queue ? ": samples grow staler while they wait in the full queue." : ".");
}

}  // namespace

std::string summary(Bottleneck bottleneck, const Figures& f) {
  switch (bottleneck) {
    case kTrainer:
      return "The trainer is the bottleneck: samples are ready before it needs them.";
    case kGeneration:
      return saturated(f) ? "Generation is the bottleneck: the trainer waits, and the replicas are saturated."
                          : "Generation is the bottleneck: the trainer waits for the replicas.";
    case kInflightCap:
      return pinned(f)
                 ? "The in-flight cap is the bottleneck: the trainer waits while requests are pinned at the cap."
                 : "The cap on admitted samples is the bottleneck: the trainer waits while queue_maxsize is used up.";
    case kReward:
      if (environment_is_slow(f) && !rewards_pile_up(f))
        return "The environment is the bottleneck: the trainer waits for episodes that spend most of their time in it.";
      return "The rewards are the bottleneck: the trainer waits for finished completions to be scored.";
    case kSync:
      return sync_blocks_trainer(f) ? "Weight sync is the bottleneck: the trainer stands still for it."
                                    : "Weight sync is the bottleneck: generation waits for new versions to be served.";
    case kStaleness:
      return f.dropped_share >= kWastedShare || !f.explains_admission
                 ? "The staleness limit is the bottleneck: generated samples are thrown away as too old."
                 : "The staleness limit is the bottleneck: generation may not run far enough ahead of the trainer.";
    case kBalanced:
      return "The run is balanced: generation just keeps up with the trainer.";
    case kUnknown:
      break;
  }
  return "The bottleneck is unknown: the log holds too little to judge.";
}

std::vector<std::string> evidence(const Figures& f, const Figures& early, const Setup& setup) {
  const bool scoring_matters = f.score + known_or(f.score_wait, 0) >= 0.1 * f.step || f.score_queue >= 2;
  std::vector<std::string> lines{
      if_known("The trainer waits {:.3g} s for samples in a step of {:.3g} s ({:.0f}%).", f.wait, f.step,
               percent(f.wait / f.step)),
      if_known("Forward and backward take {:.3g} s ({:.0f}% of a step).", f.fwd_bwd, percent(f.fwd_bwd / f.step)),
      f.samples_per_microbatch < 2
          ? if_known("Micro-batches are not packed: the mean number of samples in one is {:.2g}.",
                     f.samples_per_microbatch)
          : "",
      if_known("MFU is {:.3g}%.", f.mfu),
      f.checkpointing
          ? if_known("Forward and backward take {:.1f} times the forward pass: gradient checkpointing is on.",
                     f.fwd_bwd / f.fwd)
          : "",
      f.sync >= 0.05 * f.step
          ? if_known("A sync holds the trainer for {:.3g} s, which is {:.3g} s a step.", f.sync_each, f.sync)
          : "",
      f.checkpoint >= 0.05 * f.step ? if_known("Checkpoints take {:.3g} s a step.", f.checkpoint) : "",
      known(f.queue) ? fmt::format("The queue holds {:.0f} samples", f.queue) +
                           (f.explains_admission ? "" : if_known(" of {:.0f}", setup.queue_maxsize)) + "."
                     : "",
      f.backpressure >= 0.05 * f.step ? if_known("Generation waits {:.3g} s a step for the trainer.", f.backpressure)
                                      : "",
      requests(f),
      if_known("The replicas generate {:.0f} tokens a second.", f.tokens_per_s),
      if_known("They run {:.0f} requests and queue {:.0f}.", f.running, f.queued),
      f.kv_cache_usage >= 0.01 ? if_known("Their KV cache is {:.0f}% full.", percent(f.kv_cache_usage)) : "",
      saturated(f) && f.explains_admission
          ? if_known("For {:.0f}% of the time, more requests would not have given more tokens.",
                     percent(f.saturated_share))
          : "",
      scoring_matters ? if_known("Scoring a group takes {:.3g} s.", f.score) : "",
      scoring_matters ? if_known("A group waits {:.3g} s to be scored.", f.score_wait) : "",
      if_known("An episode spends {:.3g} s in its environment ({:.0f}% of its time).", f.environment,
               percent(f.environment_share)),
      f.score_queue >= 2 ? if_known("{:.0f} groups wait to be scored.", f.score_queue) : "",
      f.score_block > 0 ? if_known("Scoring stalls generation for {:.3g} s.", f.score_block) : "",
      starved(f) == true && f.staleness_share >= kBlockedShare
          ? if_known("For {:.0f}% of the time no sample may start. A version takes {:.3g} s to be served, and a "
                     "step's slowest request {:.3g} s.",
                     percent(f.staleness_share), f.lag, f.slowest_request)
          : "",
      f.dropped >= 0.5 ? if_known("{:.0f} samples a step are dropped as stale.", f.dropped) : "",
      staleness(f, early, setup)};
  std::erase(lines, "");
  return lines;
}

std::vector<std::string> missing(Bottleneck bottleneck, const Figures& f, const Setup& setup) {
  std::vector<std::string> names;
  const auto need = [&](bool absent, const char* name) {
    if (absent) names.emplace_back(name);
  };
  const bool unknown = bottleneck == kUnknown;
  need(!known(f.wait), "perf/rollout_wait_s");
  need(!known(f.step), "perf/step_s or perf/fwd_bwd_s");
  need(unknown && starved(f) == true,
       "why the trainer waits while the replicas are idle (do the prompts come slowly?)");
  need(unknown && !known(f.queue), "sample/rollout_queue_size");
  need(known(f.queue) && !known(setup.queue_maxsize), "the queue's size (--queue-maxsize)");
  if (starved(f) == false) return names;
  need(!known(f.inflight), "rollout/inflight");
  need(!known(f.cap) && !f.self_tuning, "the in-flight cap (--max-inflight)");
  need(!known(f.replicas), "the number of replicas (--replicas)");
  need(!known(f.saturated_share), "the replicas' load (rollout/vllm_queued_requests or rollout/kv_cache_usage)");
  return names;
}

}  // namespace noria::metrics
