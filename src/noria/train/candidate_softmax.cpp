#include "noria/train/candidate_softmax.h"

#include <ATen/TensorOperators.h>

#include "noria/model/tensors.h"

namespace noria::train {

CandidateSoftmax::CandidateSoftmax(const at::Tensor& table, double scale, std::span<const run::Target> targets) {
  std::vector<std::int64_t> sampled(targets.size()), owners, places;
  for (std::int64_t i = 0, row_start = 0; i < std::ssize(targets); ++i) {
    if (i > 0 && targets[i].position != targets[i - 1].position) row_start += table.size(1);
    for (const Token candidate : targets[i].candidates) {
      if (candidate == targets[i].token) sampled[i] = std::ssize(places);
      owners.push_back(i);
      places.push_back(row_start + candidate);
    }
  }
  sampled_ = model::to_tensor(sampled, table.device());
  owners_ = model::to_tensor(owners, table.device());
  places_ = model::to_tensor(places, table.device());

  const at::Tensor logits = table.take(places_) * scale;
  const at::Tensor largest = logits.take(sampled_).scatter_reduce(0, owners_, logits, "amax");
  const at::Tensor shifted = logits - largest.take(owners_);
  logprobs_ = shifted - sum_by_target(shifted.exp()).log().take(owners_);
}

at::Tensor CandidateSoftmax::sum_by_target(const at::Tensor& values) const {
  return values.new_zeros(sampled_.sizes()).index_add_(0, owners_, values);
}

at::Tensor CandidateSoftmax::entropies() const { return -sum_by_target(logprobs_.exp() * logprobs_); }

void CandidateSoftmax::backward(const at::Tensor& table, const at::Tensor& weights) const {
  const at::Tensor derivatives = (-logprobs_.exp() * weights.take(owners_)).index_add_(0, sampled_, weights);
  table.zero_().view({-1}).index_add_(0, places_, derivatives);
}

}  // namespace noria::train
