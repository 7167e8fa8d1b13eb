#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "noria/metrics/record.h"
#include "noria/train/loss.h"
#include "noria/train/row_plan.h"

namespace noria::train {

// The forward and backward passes of one rank's share of a step. Its arguments must outlive it.
class RowRunner {
 public:
  // What one rank did. Only metrics() reads it.
  using Tally = std::vector<double>;

  // The adapter is null if the model's own weights are trained. `reference` is the model that the KL term compares
  // with.
  RowRunner(const model::Model& model, const model::Adapter* adapter, const model::Model& reference,
            const TrainerOptions& options);

  // Adds to the gradients. `between_rows` may throw to give up.
  Tally run(std::span<const rollout::Group> groups, Forest forest, int rank, int ranks,
            const std::function<void()>& between_rows);
  // From every rank's tally.
  metrics::Record metrics(std::span<const Tally> tallies) const;

 private:
  RowLimits measure_limits(int ranks) const;
  at::Tensor reference_logprobs(const Row& row);

  const model::Model& reference_;
  const TrainerOptions& options_;
  model::Arena arena_;
  Predictor policy_;
  // Measured at the first step, when any replicas on this machine have taken their memory.
  std::optional<RowLimits> limits_;
};

}  // namespace noria::train
