#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "noria/metrics/record.h"
#include "noria/run/micro_batch_plan.h"
#include "noria/train/loss.h"
#include "noria/train/options.h"

namespace noria::train {

using run::Forest;

// The forward and backward passes of one rank's share of a step. Its arguments must outlive it.
class MicroBatchRunner {
 public:
  // What one rank did. Only metrics() reads it.
  using Tally = std::vector<double>;

  // The adapter is null if the model's own weights are trained. The KL term compares with `reference` under
  // `reference_adapter`, which may be null too.
  MicroBatchRunner(const model::Model& model, const model::Adapter* adapter, const model::Model& reference,
                   const model::Adapter* reference_adapter, const TrainerOptions& options);

  // Adds to the gradients. `between` may throw to give up.
  Tally run_all(std::span<const rollout::Group> groups, Forest forest, int rank, int ranks,
                const std::function<void()>& between);
  // Of this rank's share of the targets, by forward passes alone.
  double sum_logprobs(Forest forest, int rank, int ranks);
  // From every rank's tally.
  metrics::Record metrics(std::span<const Tally> tallies) const;

 private:
  run::MicroBatchLimits measure_limits(int ranks) const;
  run::MicroBatchPlan plan_share(Forest forest, int rank, int ranks);
  at::Tensor reference_logprobs(const MicroBatch& batch);

  const TrainerOptions& options_;
  model::Arena arena_;
  Predictor policy_, reference_;
  // Measured at the first step, when any replicas on this machine have taken their memory.
  std::optional<run::MicroBatchLimits> limits_;
};

}  // namespace noria::train
