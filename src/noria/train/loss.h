#pragma once

#include <span>

#include "noria/metrics/record.h"
#include "noria/run/options.h"
#include "noria/train/predictions.h"

namespace noria::train {

using run::LossOptions;
using run::StepSize;

// Throws BadInput for a name that it does not know.
void check_loss(const LossOptions& options);

// The loss of one optimizer step, however its tokens are spread over micro-batches and ranks. docs/training.md has the
// formulas.
class Loss {
 public:
  enum Sum { kLoss, kRatio, kKl, kEntropy, kClippedLow, kClippedHigh, kReferenceKl, kSums };

  Loss(const Predictor& policy, LossOptions options, StepSize step);

  // Runs the output head forward and backward, and returns the gradient of `hidden`. `reference` has the reference
  // model's logprob of each target, and is needed only if beta is set.
  at::Tensor backward(const at::Tensor& hidden, const MicroBatch& batch, const at::Tensor& reference);

  // Over the targets so far. This waits for the device.
  std::vector<double> sums() const;
  // The loss, and the means over that many targets. With none there are no means.
  static metrics::Record metrics(const LossOptions& options, std::span<const double> sums, double targets);

 private:
  // One value for each target. The last two are undefined unless the options need them.
  struct Columns {
    at::Tensor sampler_logprob, advantage, weight, sequence_log_ratio, reference;

    Columns part(std::int64_t first, std::int64_t count) const;
  };

  Columns columns_of(const at::Tensor& hidden, const MicroBatch& batch, const at::Tensor& reference) const;
  // Adds to the sums, and returns the loss's derivative by each logprob.
  at::Tensor derive(const Predictions& predictions, const Columns& columns);

  Predictor policy_;
  LossOptions options_;
  StepSize step_;
  at::Tensor sums_;
};

}  // namespace noria::train
