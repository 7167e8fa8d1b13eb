#include "noria/train/loop.h"

#include <utility>

#include "noria/base/error.h"
#include "noria/base/time.h"
#include "noria/train/trainer.h"

namespace noria::train {

Loop::Loop(Trainer& trainer, rollout::Rollout& rollout, metrics::Log& log, rollout::Options options)
    : trainer_(trainer), rollout_(rollout), log_(log), options_(std::move(options)), version_(options_.start_version) {}

void Loop::run_until(std::int64_t steps) {
  while (trainer_.steps() < steps) step();
  trainer_.policy().flush();
}

void Loop::step() {
  const Stopwatch whole;
  const auto give_up_if_stopped = [&] {
    if (!rollout_.stopped()) return;
    rollout_.next_batch();  // Throws the cause of a failure.
    throw Error("stopped after step {}", trainer_.steps());
  };
  std::optional<rollout::Batch> batch = rollout_.next_batch();
  give_up_if_stopped();
  if (!batch) throw BadInput("the run has only {} steps", options_.max_steps);

  metrics::Record record = std::move(batch->metrics);
  record.merge(trainer_.compute_gradients(batch->groups, give_up_if_stopped));
  record.merge(trainer_.update());
  const std::int64_t steps = trainer_.steps();
  if (steps % options_.weight_sync_steps == 0 || steps == options_.max_steps) {
    const Stopwatch sync;
    rollout_.set_version(++version_);
    record.merge(trainer_.policy().publish(version_));
    record["perf/weight_sync_s"] = sync.seconds();
  }
  record["version"] = static_cast<double>(version_);
  record["perf/step_s"] = whole.seconds();
  log_.append(steps, record);
  Step finished{steps, std::move(record), {}};
  for (const rollout::Group& group : batch->groups) finished.prompt_ids.push_back(group.prompt_id);
  const std::lock_guard lock(mutex_);
  finished_.push_back(std::move(finished));
}

std::vector<Loop::Step> Loop::take_steps() {
  const std::lock_guard lock(mutex_);
  return std::exchange(finished_, {});
}

}  // namespace noria::train
