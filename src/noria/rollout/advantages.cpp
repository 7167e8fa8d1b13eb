#include "noria/rollout/advantages.h"

#include <algorithm>

#include "noria/rollout/tally.h"

namespace noria::rollout {

double assign_advantages(std::span<Sample> group, const Options& options) {
  Tally rewards;
  for (const Sample& sample : group) rewards.add(sample.reward);
  // The mean of equal rewards can be off by a rounding error, which would pass for a signal.
  const double mean = rewards.min() == rewards.max() ? rewards.min() : rewards.mean();
  Tally squares;
  for (const Sample& sample : group) squares.add((sample.reward - mean) * (sample.reward - mean));
  const double deviation = std::sqrt(squares.mean());
  const auto scored = static_cast<double>(
      std::ranges::count_if(group, [](const Sample& sample) { return !std::isnan(sample.reward); }));
  const double scale = [&] {
    if (options.scale_rewards == "none") return 1.0;
    if (options.scale_rewards == "mean") return std::max(0.0, mean - rewards.min()) + 1e-8;
    if (options.unbiased_reward_std) return deviation * std::sqrt(scored / std::max(1.0, scored - 1)) + 1e-4;
    return deviation + 1e-8;
  }();
  for (Sample& sample : group) sample.advantage = std::isnan(sample.reward) ? 0 : (sample.reward - mean) / scale;
  return deviation;
}

}  // namespace noria::rollout
