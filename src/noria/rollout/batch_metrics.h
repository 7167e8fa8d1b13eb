#pragma once

#include <span>

#include "noria/metrics/record.h"
#include "noria/rollout/ledger.h"
#include "noria/rollout/live_group.h"

namespace noria::rollout {

// What can be said of a batch from its groups and the ledger. A mean over nothing is NaN.
metrics::Record batch_metrics(std::span<const LiveGroup> groups, const Ledger& ledger, Version trainer, Seconds now);

}  // namespace noria::rollout
