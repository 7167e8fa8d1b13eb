#pragma once

#include "noria/metrics/history.h"

namespace noria::metrics {

// What a window of steps looked like on average. Times are seconds a step.
struct Figures {
  // The window must not be empty. `sync_steps` is sync_period() of the whole run.
  static Figures of(Window window, const Setup& setup, double sync_steps);

  double first_step, last_step;

  // The trainer's time. If the step's own is not logged, or leaves out the sync, it is the sum of the parts.
  double step, wait, fwd_bwd, fwd, recompute, compute, checkpoint;
  double sync, sync_each, sync_steps;
  bool sync_is_certain;  // Otherwise it is taken to come with every step.
  double unexplained;    // The part of a logged step that is neither compute nor sync.

  double samples, groups, samples_per_microbatch, microbatch_tokens, forwarded_tokens, trained_tokens, mfu,
      memory_share;
  bool checkpointing;

  double queue, queue_fill, backpressure;
  double replicas, inflight, cap, tokens_per_s;
  bool self_tuning, cap_inferred;
  double pinned_share;  // Of the time, with requests held back by the cap.
  double running, queued, kv_cache_usage, saturated_share;

  double score, score_wait, score_queue, score_block;
  double duration;                        // From a group's admission until it is generated.
  double environment, environment_share;  // Of an episode.
  double staleness, staleness_max, dropped, dropped_share;

  // Only Noria logs why admission stood still.
  bool explains_admission;
  double staleness_share, lag, slowest_request;
  double window_steps;    // Steps that a sample may take from its admission to the end of its training.
  double steps_in_queue;  // The same, by queue_maxsize alone.
  bool queue_sets_window;

  double trainer() const { return step - known_or(wait, 0); }
};

}  // namespace noria::metrics
