#include "noria/train/loop.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "noria/base/error.h"
#include "noria/base/time.h"
#include "noria/train/step_metrics.h"
#include "noria/train/tenure.h"
#include "noria/train/trainer.h"

namespace noria::train {
namespace {

// A trainer that waits this long may be waiting for versions that its successor's have replaced.
constexpr Seconds kSuspiciousWait{5};

}  // namespace

Loop::Loop(Tenure& tenure, rollout::Rollout& rollout, metrics::Log& log, rollout::Options options)
    : tenure_(tenure), rollout_(rollout), log_(log), options_(std::move(options)), lap_start_s_(tenure.elapsed_s()) {}

void Loop::run_until(std::int64_t steps) {
  if (steps > options_.max_steps) throw BadInput("the run has only {} steps", options_.max_steps);
  while (tenure_.trainer().steps() < steps) step();
  tenure_.trainer().policy().flush();
}

void Loop::step() {
  Trainer& trainer = tenure_.trainer();
  rollout::Batch batch = wait_for_batch();
  metrics::Record record = std::move(batch.metrics);
  record.merge(trainer.compute_gradients(batch.groups, [this] { give_up_if_stopped(); }));
  const std::int64_t before = trainer.steps();
  try {
    update_and_publish(record);
  } catch (...) {
    // The checkpoint that follows has this update, so it must also have its prompts.
    if (trainer.steps() > before) finish_step(std::move(record), batch);
    throw;
  }
  finish_step(std::move(record), batch);
  // The last step's checkpoint waits for the last evaluation.
  if (trainer.steps() < options_.max_steps) tenure_.checkpoint_if_due();
}

rollout::Batch Loop::wait_for_batch() {
  while (true) {
    std::optional<rollout::Batch> batch;
    try {
      batch = rollout_.next_batch(kSuspiciousWait);
    } catch (const Error&) {
      // If a version was never served because its upload failed, that is the cause to report.
      tenure_.trainer().policy().flush();
      throw;
    }
    give_up_if_stopped();
    if (batch) return std::move(*batch);
    try {
      tenure_.lease().check();
    } catch (const Retryable& error) {
      spdlog::debug("cannot tell whether another trainer has taken over: {}", error.what());
    }
  }
}

void Loop::give_up_if_stopped() {
  if (!rollout_.stopped()) return;
  rollout_.next_batch();  // Throws the cause of a failure.
  throw Error("stopped after step {}", tenure_.trainer().steps());
}

void Loop::update_and_publish(metrics::Record& record) {
  Trainer& trainer = tenure_.trainer();
  const Stopwatch held;
  tenure_.wait_for_checkpoint_copy();
  record["perf/checkpoint_s"] = held.seconds();
  record.merge(trainer.update());
  if (trainer.steps() % options_.weight_sync_steps != 0 && trainer.steps() != options_.max_steps) return;
  const Stopwatch sync;
  rollout_.set_version(tenure_.next_version());
  record.merge(trainer.policy().publish(tenure_.version()));
  record["perf/weight_sync_s"] = sync.seconds();
}

void Loop::finish_step(metrics::Record record, const rollout::Batch& batch) {
  for (const rollout::Group& group : batch.groups) tenure_.consume_prompt(group.prompt_id);
  record["version"] = static_cast<double>(tenure_.version());
  if (const std::int64_t saved = tenure_.saved_step(); saved >= 0) {
    record["checkpoint/step"] = static_cast<double>(saved);
  }
  record["sample/skipped_prompts_total"] = static_cast<double>(skipped_prompts_.exchange(0));
  const double step_s = lap(record);
  add_step_metrics(record, batch.groups, step_s);
  const std::int64_t steps = tenure_.trainer().steps();
  log_.append(steps, record);
  const std::lock_guard lock(mutex_);
  finished_.push_back({steps, std::move(record)});
}

metrics::Record Loop::log_evaluation(metrics::Record record) {
  const double eval_s = lap(record);
  record["perf/eval_s"] = eval_s;
  log_.append(tenure_.trainer().steps(), record);
  return record;
}

double Loop::lap(metrics::Record& record) {
  const double now = record["time"] = tenure_.elapsed_s();
  return now - std::exchange(lap_start_s_, now);
}

void Loop::skip_prompt(std::int64_t prompt) {
  tenure_.consume_prompt(prompt);
  ++skipped_prompts_;
}

std::vector<Loop::Step> Loop::take_steps() {
  const std::lock_guard lock(mutex_);
  return std::exchange(finished_, {});
}

}  // namespace noria::train
