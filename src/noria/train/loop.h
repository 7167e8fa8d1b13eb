#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "noria/metrics/log.h"
#include "noria/rollout/rollout.h"

namespace noria::train {

class Trainer;

// Take a batch, update, publish, log. It never touches Python, so no reward function can hold it up.
// The trainer's policy must be connected to its bucket, and the three arguments must outlive the loop.
class Loop {
 public:
  struct Step {
    std::int64_t number;
    metrics::Record metrics;
    // These prompts will not be generated or scored again.
    std::vector<std::int64_t> prompt_ids;
  };

  // `options` are the rollout's.
  Loop(Trainer& trainer, rollout::Rollout& rollout, metrics::Log& log, rollout::Options options);

  // Returns when that many steps are done and the last version is in the bucket. Throws if the rollout fails or is
  // stopped; the weights are then those of the last whole step.
  void run_until(std::int64_t steps);

  // Only between calls to run_until().
  Version version() const { return version_; }
  // The steps finished since the last call. Any thread may call it.
  std::vector<Step> take_steps();

 private:
  void step();

  Trainer& trainer_;
  rollout::Rollout& rollout_;
  metrics::Log& log_;
  rollout::Options options_;
  Version version_;
  std::mutex mutex_;
  std::vector<Step> finished_;
};

}  // namespace noria::train
