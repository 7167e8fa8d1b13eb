#include "noria/metrics/figures.h"

#include <algorithm>

namespace noria::metrics {
namespace {

// A backward pass costs at most twice the forward pass, and checkpointing adds one more forward pass.
constexpr double kPassesWithCheckpointing = 3.6;
constexpr double kAtTheCap = 0.93;

double last(Window window, const std::string& name) {
  const std::vector<double> all = values(window, name);
  return all.empty() ? NAN : all.back();
}

// For what is logged only when it happens.
double mean_of_events(Window window, const std::string& name) {
  const std::vector<double> events = values(window, name);
  return known_or(mean(events) * std::ssize(events) / std::ssize(window), 0);
}

void read_times(Figures& f, Window window) {
  const double logged_step = mean(window, "perf/step_s");
  f.wait = mean(window, "perf/rollout_wait_s");
  f.fwd_bwd = mean(window, "perf/fwd_bwd_s");
  f.fwd = mean(window, "perf/fwd_s");
  f.compute = f.fwd_bwd + known_or(mean(window, "perf/optimizer_s"), 0);
  f.checkpoint = mean_of_events(window, "perf/checkpoint_s");

  std::vector<double> syncs = values(window, "perf/weight_sync_s");
  std::erase_if(syncs, [](double seconds) { return seconds <= 0; });
  f.sync_each = mean(syncs);
  const double parts = known_or(f.compute, 0) + known_or(f.wait, 0) + f.checkpoint;
  f.sync_is_certain = known(f.sync_steps) || known(logged_step);
  f.sync = known_or(f.sync_each, 0) / known_or(f.sync_steps, 1);
  if (!known(f.sync_steps)) f.sync = std::fmin(f.sync, known(logged_step) ? std::max(0.0, logged_step - parts) : NAN);

  f.step = known(f.compute) || known(logged_step) ? std::fmax(logged_step, parts + f.sync) : NAN;
  if (!(f.step > 0)) f.step = NAN;
  f.unexplained = logged_step - f.compute - f.sync - f.checkpoint;
}

void read_batches(Figures& f, Window window, const Setup& setup) {
  f.samples = known_or(mean(window, "batch/samples_per_step"), setup.samples_per_step);
  f.groups = known_or(f.samples / setup.num_generations, mean(window, "batch/groups_per_step"));
  f.recompute = mean(window, "perf/recompute_s");
  f.samples_per_microbatch = mean(window, "batch/samples_per_row");
  f.microbatch_tokens = known_or(mean(window, "batch/row_tokens_mean"),
                                 mean(window, "sample/forwarded_tokens_mean") * f.samples_per_microbatch);
  f.forwarded_tokens = mean(window, "batch/forwarded_tokens_per_step");
  f.trained_tokens = mean(window, "batch/trained_tokens_per_step");
  f.mfu = known_or(mean(window, "perf/mfu_fwd_bwd"), mean(window, "perf/mfu_wall_clock"));
  f.memory_share = mean(window, "perf/memory_gib") / mean(window, "perf/memory_total_gib");
  double setting = known_or(setup.gradient_checkpointing, last(window, "gradient_checkpointing"));
  // Left to itself, Noria checkpoints only the micro-batches that would not fit, which is nothing to turn off.
  if (known(last(window, "batch/checkpointed_frac"))) setting = known_or(setting, 0);
  f.checkpointing = known(setting) ? setting != 0 : f.fwd > 0 && f.fwd_bwd >= kPassesWithCheckpointing * f.fwd;
}

void read_requests(Figures& f, Window window, const Setup& setup) {
  f.replicas = known_or(last(window, "replicas/up"), setup.replicas);
  f.tokens_per_s = mean(window, "rollout/generated_tok_s");
  f.self_tuning = setup.max_inflight < 0;
  const std::vector<double> open = values(window, "rollout/inflight");
  f.inflight = known_or(mean(window, "rollout/inflight_mean"), mean(open));
  f.cap = std::fmin(mean(window, "rollout/inflight_cap"), f.self_tuning ? NAN : setup.max_inflight);
  // Lengths vary, so only a cap holds the count still.
  f.cap_inferred = !known(f.cap) && open.size() >= 3 && std::ranges::min(open) == std::ranges::max(open) && open[0] > 0;
  if (f.cap_inferred) f.cap = open[0];
  const auto at_cap = std::ranges::count_if(open, [&](double count) { return count >= kAtTheCap * f.cap; });
  f.pinned_share = known_or(mean(window, "rollout/inflight_block_s") / f.step,
                            known(f.cap) && !open.empty() ? 1.0 * at_cap / std::ssize(open) : NAN);

  f.running = mean(window, "rollout/vllm_running_requests");
  f.queued = mean(window, "rollout/vllm_queued_requests");
  f.kv_cache_usage = mean(window, "rollout/kv_cache_usage");
  const bool crowded =
      f.queued >= std::max(1.0, 0.1 * known_or(f.running, known_or(f.inflight, 0))) || f.kv_cache_usage >= 0.85;
  f.saturated_share = known_or(mean(window, "rollout/saturated_s") / f.step,
                               known(f.queued) || known(f.kv_cache_usage) ? static_cast<double>(crowded) : NAN);
}

void read_staleness(Figures& f, Window window, const Setup& setup) {
  f.staleness = mean(window, "sample/staleness_mean");
  f.staleness_max = median(values(window, "sample/staleness_max"));
  // A record sums the drops of all the steps that it stands for.
  const double steps_a_record = std::fmax(1, (f.last_step - f.first_step) / (std::ssize(window) - 1));
  f.dropped = mean_of_events(window, "sample/dropped_stale_total") / known_or(steps_a_record, 1);
  // A step seldom trains more samples than can be in flight.
  f.dropped_share = f.dropped / (f.dropped + known_or(f.samples, known_or(f.inflight, f.cap)));

  f.staleness_share = mean(window, "rollout/staleness_block_s") / f.step;
  f.explains_admission = known(f.staleness_share);
  f.lag = known_or(mean(window, "sync/lag_s"), 0);
  f.slowest_request = mean(window, "rollout/request_max_s");
  const double by_staleness = (known_or(setup.max_staleness, f.staleness_max) + 1) * known_or(f.sync_steps, 1);
  f.steps_in_queue = setup.queue_maxsize / f.samples + 1;
  f.queue_sets_window = f.steps_in_queue < by_staleness;
  f.window_steps = f.queue_sets_window ? f.steps_in_queue : by_staleness;
}

}  // namespace

Figures Figures::of(Window window, const Setup& setup, double sync_steps) {
  Figures f{};
  f.first_step = value(window.front(), "step");
  f.last_step = value(window.back(), "step");
  f.sync_steps = sync_steps;
  read_times(f, window);
  read_batches(f, window, setup);
  read_requests(f, window, setup);
  read_staleness(f, window, setup);
  f.queue = mean(window, "sample/rollout_queue_size");
  f.queue_fill = f.queue / setup.queue_maxsize;
  f.backpressure = mean(window, "rollout/backpressure_s");
  f.score = mean(window, "rollout/score_s");
  f.score_wait = mean(window, "rollout/score_wait_s");
  f.score_queue = mean(window, "rollout/score_queue_size");
  f.score_block = mean_of_events(window, "rollout/score_block_s");
  f.environment = mean(window, "env/episode_s");
  f.duration = mean(window, "rollout/duration_s");
  f.environment_share = f.environment / f.duration;
  return f;
}

}  // namespace noria::metrics
