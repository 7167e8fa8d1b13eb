#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "noria/run/packing.h"

namespace noria::train {

// The softmax of each target over its own candidates. The table has a row of fp32 logits for each of the targets'
// distinct positions, and only the candidates' entries are read.
class CandidateSoftmax {
 public:
  CandidateSoftmax(const at::Tensor& table, double scale, std::span<const run::Target> targets);

  // One value for each target.
  at::Tensor logprobs() const { return logprobs_.take(sampled_); }
  at::Tensor entropies() const;
  // Overwrites the table with the derivative of the weighted sum of the logprobs by the scaled table.
  void backward(const at::Tensor& table, const at::Tensor& weights) const;

 private:
  at::Tensor sum_by_target(const at::Tensor& values) const;

  // For each target, its own token's place among all the candidates.
  at::Tensor sampled_;
  // For each candidate: its target, its place in the table, and its logprob.
  at::Tensor owners_, places_, logprobs_;
};

}  // namespace noria::train
