#pragma once

#include "noria/run/options.h"
#include "noria/run/packing.h"

namespace noria::run {

// In tokens of one micro-batch.
struct MicroBatchLimits {
  // A longer micro-batch keeps the device no busier.
  std::int64_t efficient;
  // The most that the memory holds, without and with checkpointing.
  std::int64_t plain, checkpointed;
};

struct MicroBatchPlan {
  std::vector<MicroBatch> batches;
  std::int64_t token_budget = 0;
  // A micro-batch with more tokens is checkpointed.
  std::int64_t most_plain = 0;
  // The multiplications of its forward passes, with a share more for those that are repeated.
  double cost = 0;

  bool checkpoints(const MicroBatch& batch) const { return std::ssize(batch.layout.tokens) > most_plain; }
};

// Follows the options that are set. Otherwise a micro-batch is checkpointed only if it would not fit, and the budget is
// the efficient one, or as much more as it takes not to compute long shared prefixes again in micro-batch after
// micro-batch.
MicroBatchPlan plan_micro_batches(const Forest& forest, const MicroBatchOptions& options,
                                  const MicroBatchLimits& limits, const Cost& cost);

}  // namespace noria::run
