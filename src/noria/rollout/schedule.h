#pragma once

#include <algorithm>
#include <cstdint>

#include "noria/rollout/options.h"

namespace noria::rollout {

// Where the trainer is, and from that, how many more groups of a given version it can use.
class Schedule {
 public:
  explicit Schedule(const Options& options)
      : options_(options), step_(options.start_step), version_(options.start_version), version_step_(step_) {}

  Version version() const { return version_; }
  bool finished() const { return step_ >= options_.max_steps; }

  // The next batch is trained at this version.
  void set_version(Version version) {
    version_ = version;
    version_step_ = step_;
  }
  void take_batch() { ++step_; }

  // The places for groups in the batches that are still to be taken and may train on this version. With 4 groups a
  // step, a sync each step, max_staleness 1 and the trainer about to take a batch at version 5, version 5 has 8 places,
  // version 4 has 4 and version 3 has none.
  std::int64_t places_for(Version sampled) const {
    // Those are not earlier steps of this run: they are the base under its adapter, or steps that a resume has undone.
    if (sampled < options_.start_version) return 0;
    const std::int64_t period = options_.weight_sync_steps;
    const std::int64_t usable_versions = sampled + options_.max_staleness - version_ + 1;
    const std::int64_t end_step = std::min((version_step_ / period + usable_versions) * period, options_.max_steps);
    return std::max<std::int64_t>(0, end_step - step_) * options_.groups_per_step;
  }

 private:
  const Options& options_;
  std::int64_t step_;  // Batches taken.
  Version version_;
  std::int64_t version_step_;  // A step that is known to train at version_.
};

}  // namespace noria::rollout
