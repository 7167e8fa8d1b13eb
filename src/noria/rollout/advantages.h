#pragma once

#include <span>

#include "noria/rollout/batch.h"
#include "noria/rollout/options.h"

namespace noria::rollout {

// Sets each advantage to (reward - mean) / scale, by Options::scale_rewards, and returns the population std. Samples
// whose reward is NaN stay out of all three and get 0. Equal rewards give exactly 0. With nothing scored it returns
// NaN.
double assign_advantages(std::span<Sample> group, const Options& options);

}  // namespace noria::rollout
