#pragma once

#include <optional>
#include <span>
#include <vector>

#include "noria/model/pass.h"
#include "noria/run/packing.h"
#include "noria/train/candidate_softmax.h"

namespace noria::train {

using run::MicroBatch;
using run::Target;

// Consecutive targets of a micro-batch, and where their positions lie among its hidden states, which are those of
// MicroBatch::positions.
struct Chunk {
  std::span<const Target> targets;
  std::int64_t first_position, positions;

  at::Tensor of(const at::Tensor& hidden) const { return hidden.narrow(0, first_position, positions); }
};

// Weights to predict with, at the sampling temperature. The adapter is null for the model's own.
struct Predictor {
  const model::Model& model;
  const model::Adapter* adapter;
  double temperature;
  model::Arena& arena;

  // A micro-batch's logits never exist at once: the head takes this many positions at a time.
  std::int64_t chunk_positions() const { return model.device().is_cpu() ? 384 : 2048; }
  std::vector<Chunk> chunks(std::span<const Target> targets) const;
  // Of each target, with no backward pass.
  at::Tensor logprobs(const at::Tensor& hidden, std::span<const Target> targets) const;
};

// The output head on one chunk of targets. Where they have candidates, each distribution is over those alone.
class Predictions {
 public:
  Predictions(const Predictor& predictor, const at::Tensor& hidden, const Chunk& chunk);

  // One value for each target.
  const at::Tensor& logprobs() const { return logprobs_; }
  at::Tensor entropies() const { return truncated_ ? truncated_->entropies() : stats_.entropy.take(targets_.rows); }
  // Returns the gradient of the chunk's hidden states. Call it once.
  at::Tensor backward(const at::Tensor& d_logprobs) const;

 private:
  const model::Model& model_;
  double scale_;
  model::Kernels::Targets targets_;
  model::Head head_;
  at::Tensor table_, logprobs_;
  model::Kernels::SoftmaxStats stats_;
  std::optional<CandidateSoftmax> truncated_;
};

}  // namespace noria::train
