#pragma once

#include <span>

#include "noria/metrics/record.h"
#include "noria/model/adapter.h"
#include "noria/train/options.h"
#include "noria/train/packing.h"

namespace noria::train {

// The clipped GRPO loss of one optimizer step, as one mean over its tokens however they are spread over rows:
//   loss = sum of -min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon_high) * A) / step_tokens
// where ratio = exp(logprob at the sampling temperature - the sampler's logprob).
class GrpoLoss {
 public:
  // `step_tokens` also counts tokens with zero advantage. The adapter is null for full fine-tuning.
  GrpoLoss(const model::Model& model, const model::Adapter* adapter, const LossOptions& options,
           std::int64_t step_tokens);

  // Runs the output head forward and backward on the targets' positions, a chunk at a time so that a row's logits
  // never exist at once. Returns the gradient of `hidden`.
  at::Tensor backward(const at::Tensor& hidden, std::span<const Target> targets);

  // The loss, and the means over the targets seen so far. With no target there are no means.
  metrics::Record metrics() const;

 private:
  void backward_chunk(const at::Tensor& hidden, std::span<const Target> targets, const at::Tensor& d_hidden);

  const model::Model& model_;
  const model::Adapter* adapter_;
  LossOptions options_;
  double step_tokens_;
  std::int64_t targets_ = 0;
  at::Tensor sums_;
};

}  // namespace noria::train
