#pragma once

#include <optional>
#include <span>

#include "noria/rollout/batch.h"

namespace noria::run {

// Tells the steps whose samples score about as well as the run's best from those of a run that has diverged. A false
// alarm only keeps an older checkpoint for longer, so it is strict.
class RewardWatch {
 public:
  explicit RewardWatch(std::optional<double> peak = std::nullopt) : peak_(peak) {}

  // Whether this step's mean reward, and the recent steps', are within two standard errors of the peak.
  bool holds_up(std::span<const rollout::Group> groups);
  // Of the smoothed reward.
  std::optional<double> peak() const { return peak_; }

 private:
  std::optional<double> smoothed_, peak_;
};

}  // namespace noria::run
