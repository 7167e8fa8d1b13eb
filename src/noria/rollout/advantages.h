#pragma once

#include <span>

#include "noria/rollout/batch.h"

namespace noria::rollout {

// Sets each advantage to (reward - mean) / (std + 1e-8), with the population std, which it returns. Samples whose
// reward is NaN stay out of both and get 0. Equal rewards give exactly 0. With nothing scored it returns NaN.
// Without `scaled` there is no division. With `unbiased` it is by the sample std + 1e-4.
double assign_advantages(std::span<Sample> group, bool scaled = true, bool unbiased = false);

}  // namespace noria::rollout
