#include "noria/run/loop.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "noria/base/error.h"
#include "noria/base/time.h"
#include "noria/run/run_state.h"
#include "noria/run/step_metrics.h"
#include "noria/run/trainer.h"

namespace noria::run {
namespace {

// A trainer that waits this long may be waiting for versions that its successor's have replaced.
constexpr Seconds kSuspiciousWait{5};

}  // namespace

Loop::Loop(RunState& state, rollout::BatchSource& source, metrics::Log& log, rollout::Options options)
    : state_(state), source_(source), log_(log), options_(std::move(options)), lap_start_s_(state.elapsed_s()) {}

void Loop::run_until(std::int64_t steps) {
  if (steps > options_.max_steps) throw BadInput("the run has only {} steps", options_.max_steps);
  try {
    while (state_.trainer().steps() < steps) step();
  } catch (...) {
    if (report_.valid()) report_.wait();
    throw;
  }
  wait_for_report();
  state_.flush([this] { give_up_if_stopped(); });
}

void Loop::step() {
  Trainer& trainer = state_.trainer();
  rollout::Batch batch = wait_for_batch();
  metrics::Record record = std::move(batch.metrics);
  record.merge(trainer.compute_gradients(batch.groups, [this] { give_up_if_stopped(); }));
  const std::int64_t before = trainer.steps();
  bool published = false;
  try {
    published = update_and_publish(record);
  } catch (...) {
    // The checkpoint that follows has this update, so it must also have its prompts.
    if (trainer.steps() > before) finish_step(std::move(record), batch, false);
    throw;
  }
  finish_step(std::move(record), batch, published);
}

rollout::Batch Loop::wait_for_batch() {
  while (true) {
    std::optional<rollout::Batch> batch;
    try {
      batch = source_.next_batch(kSuspiciousWait);
    } catch (const Error&) {
      // If a version was never served because its upload failed, that is the cause to report.
      wait_for_report();
      const Stopwatch waited;
      state_.flush([&] {
        if (waited.seconds() > kSuspiciousWait.count()) give_up_if_stopped();
      });
      throw;
    }
    give_up_if_stopped();
    if (batch) return std::move(*batch);
    try {
      state_.lease().check_within(kSuspiciousWait);
    } catch (const Retryable& error) {
      spdlog::debug("cannot tell whether another trainer has taken over: {}", error.what());
    }
  }
}

void Loop::give_up_if_stopped() {
  if (!source_.stopped()) return;
  source_.next_batch(std::nullopt);  // Throws the cause of a failure.
  throw Error("stopped after step {}", state_.trainer().steps());
}

bool Loop::update_and_publish(metrics::Record& record) {
  Trainer& trainer = state_.trainer();
  const Stopwatch encoding;
  wait_for_report();
  const double encoding_s = encoding.seconds();
  const Stopwatch copying;
  state_.wait_for_checkpoint_copy();
  record["perf/checkpoint_s"] = copying.seconds();
  record.merge(trainer.update());
  if (trainer.steps() % options_.weight_sync_steps != 0 && trainer.steps() != options_.max_steps) return false;
  const Stopwatch sync;
  source_.set_version(state_.next_version());
  trainer.publish(state_.version());
  record["perf/weight_sync_s"] = encoding_s + sync.seconds();
  return true;
}

void Loop::finish_step(metrics::Record record, const rollout::Batch& batch, bool published) {
  state_.record_step(batch);
  record["version"] = static_cast<double>(state_.version());
  if (const std::int64_t saved = state_.saved_step(); saved >= 0) {
    record["checkpoint/step"] = static_cast<double>(saved);
  }
  record["sample/skipped_prompts_total"] = static_cast<double>(skipped_prompts_.exchange(0));
  const double step_s = lap(record);
  add_step_metrics(record, batch.groups, step_s);
  report_ = std::async(std::launch::async, &Loop::report_step, this, Step{state_.trainer().steps(), std::move(record)},
                       published);
}

void Loop::report_step(Step step, bool published) {
  try {
    if (published) step.metrics.merge(state_.trainer().published_size());
  } catch (const Error& error) {
    // The publisher throws it again at the next update, and this step must be in the log before then.
    spdlog::debug("the size of version {} is not known: {}", state_.version(), error.what());
  }
  log_.append(step.number, step.metrics);
  // The last step's checkpoint waits for the last evaluation.
  if (step.number < options_.max_steps) state_.checkpoint_if_due();
  const std::lock_guard lock(mutex_);
  finished_.push_back(std::move(step));
}

void Loop::wait_for_report() {
  if (report_.valid()) report_.get();
}

metrics::Record Loop::log_evaluation(metrics::Record record) {
  const double eval_s = lap(record);
  record["perf/eval_s"] = eval_s;
  record["version"] = static_cast<double>(state_.version());
  log_.append(state_.trainer().steps(), record);
  return record;
}

double Loop::take_idle_s() {
  metrics::Record unused;
  return lap(unused);
}

double Loop::lap(metrics::Record& record) {
  const double now = record["time"] = state_.elapsed_s();
  return now - std::exchange(lap_start_s_, now);
}

void Loop::skip_prompt(std::int64_t prompt) {
  state_.consume_prompt(prompt);
  ++skipped_prompts_;
}

std::vector<Loop::Step> Loop::take_steps() {
  const std::lock_guard lock(mutex_);
  return std::exchange(finished_, {});
}

}  // namespace noria::run
