#include "noria/run/reward_watch.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace noria::run {
namespace {

constexpr double kSmoothing = 0.25;

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double standard_error(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / std::max(1.0, count - 1) / count);
}

}  // namespace

bool RewardWatch::holds_up(std::span<const rollout::Group> groups) {
  std::vector<double> rewards, group_means;
  for (const rollout::Group& group : groups) {
    rewards.resize(group.samples.empty() ? rewards.size() : 0);
    for (const rollout::Sample& sample : group.samples) rewards.push_back(sample.reward);
    if (!group.samples.empty()) group_means.push_back(mean_of(rewards));
  }
  if (group_means.empty()) return false;
  const double mean = mean_of(group_means);
  const double smoothed = std::lerp(smoothed_.value_or(mean), mean, kSmoothing);
  const double peak = std::max(peak_.value_or(smoothed), smoothed);
  smoothed_ = smoothed;
  peak_ = peak;
  // A group's samples share a prompt, so the group is the unit wherever there are several.
  return std::min(mean, smoothed) >= peak - 2 * standard_error(group_means.size() > 1 ? group_means : rewards);
}

}  // namespace noria::run
