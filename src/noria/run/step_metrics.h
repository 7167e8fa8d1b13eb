#pragma once

#include <span>

#include "noria/metrics/record.h"
#include "noria/rollout/batch.h"

namespace noria::run {

// Completes a step's record with its counts and rates, and with the time that none of its stages accounts for.
void add_step_metrics(metrics::Record& record, std::span<const rollout::Group> groups, double step_s);

}  // namespace noria::run
