#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <mutex>
#include <vector>

#include "noria/metrics/log.h"
#include "noria/rollout/batch_source.h"
#include "noria/rollout/options.h"

namespace noria::run {

class RunState;

// Take a batch, update, publish, log, checkpoint. With the native learner it runs no Python, so no reward function
// can hold it up.
// The three arguments must outlive the loop.
class Loop {
 public:
  struct Step {
    std::int64_t number;
    metrics::Record metrics;
  };

  // Of the `options` it reads max_steps and weight_sync_steps.
  Loop(RunState& state, rollout::BatchSource& source, metrics::Log& log, rollout::Options options);

  // Returns when that many steps are done and the last version is in the bucket. Throws if the source fails or is
  // stopped; the weights, the log and the prompt ledger are then those of the last whole step.
  void run_until(std::int64_t steps);
  // Logs an evaluation that has taken all the time since the last step, and returns it with its times.
  metrics::Record log_evaluation(metrics::Record record);
  // The seconds since the last step, which then count for no step. Call it while no step is running.
  double take_idle_s();

  // Counts a prompt as used up without training on it. Any thread may call it.
  void skip_prompt(std::int64_t prompt);
  // The steps finished since the last call. Any thread may call it.
  std::vector<Step> take_steps();

 private:
  void step();
  rollout::Batch wait_for_batch();
  void give_up_if_stopped();
  // Returns whether it has published.
  bool update_and_publish(metrics::Record& record);
  void finish_step(metrics::Record record, const rollout::Batch& batch, bool published);
  void report_step(Step step, bool published);
  void wait_for_report();
  // Sets `time`, and returns the seconds since it was last set.
  double lap(metrics::Record& record);

  RunState& state_;
  rollout::BatchSource& source_;
  metrics::Log& log_;
  rollout::Options options_;
  double lap_start_s_;
  std::mutex mutex_;
  std::vector<Step> finished_;
  std::atomic<std::int64_t> skipped_prompts_ = 0;
  // The last step's record waits for its delta's size, and the trainer does not.
  std::future<void> report_;
};

}  // namespace noria::run
