#include "noria/rollout/advantages.h"

#include <algorithm>

#include "noria/rollout/tally.h"

namespace noria::rollout {

double assign_advantages(std::span<Sample> group, bool scaled, bool unbiased) {
  Tally rewards;
  for (const Sample& sample : group) rewards.add(sample.reward);
  // The mean of equal rewards can be off by a rounding error, which would pass for a signal.
  const double mean = rewards.min() == rewards.max() ? rewards.min() : rewards.mean();
  Tally squares;
  for (const Sample& sample : group) squares.add((sample.reward - mean) * (sample.reward - mean));
  const double deviation = std::sqrt(squares.mean());
  const auto scored = static_cast<double>(
      std::ranges::count_if(group, [](const Sample& sample) { return !std::isnan(sample.reward); }));
  const double scale = unbiased ? deviation * std::sqrt(scored / std::max(1.0, scored - 1)) + 1e-4 : deviation + 1e-8;
  for (Sample& sample : group)
    sample.advantage = std::isnan(sample.reward) ? 0 : (sample.reward - mean) / (scaled ? scale : 1);
  return deviation;
}

}  // namespace noria::rollout
