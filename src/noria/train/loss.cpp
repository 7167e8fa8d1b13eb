#include "noria/train/loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "noria/model/pass.h"
#include "noria/model/tensors.h"

namespace noria::train {
namespace {

using at::Tensor;

constexpr std::int64_t kChunkPositions = 128;

enum Sum { kLoss, kRatio, kKl, kEntropy, kClippedLow, kClippedHigh, kSums };

}  // namespace

GrpoLoss::GrpoLoss(const model::Model& model, const model::Adapter* adapter, const LossOptions& options,
                   std::int64_t step_tokens)
    : model_(model),
      adapter_(adapter),
      options_(options),
      step_tokens_(static_cast<double>(std::max<std::int64_t>(step_tokens, 1))),
      sums_(at::zeros({kSums}, at::dtype(at::kFloat).device(model.device()))) {}

Tensor GrpoLoss::backward(const Tensor& hidden, std::span<const Target> targets) {
  Tensor d_hidden = at::zeros_like(hidden);
  targets_ += std::ssize(targets);
  while (!targets.empty()) {
    std::size_t end = 1;
    for (std::int64_t positions = 1; end < targets.size(); ++end) {
      if (targets[end].position != targets[end - 1].position && ++positions > kChunkPositions) break;
    }
    backward_chunk(hidden, targets.first(end), d_hidden);
    targets = targets.subspan(end);
  }
  return d_hidden;
}

void GrpoLoss::backward_chunk(const Tensor& hidden, std::span<const Target> targets, const Tensor& d_hidden) {
  std::vector<std::int64_t> positions, rows, cells;
  std::vector<float> sampler_logprobs, advantages;
  for (const Target& target : targets) {
    if (positions.empty() || positions.back() != target.position) positions.push_back(target.position);
    rows.push_back(std::ssize(positions) - 1);
    cells.push_back(rows.back() * model_.config().vocab_size + target.token);
    sampler_logprobs.push_back(target.sampler_logprob);
    advantages.push_back(target.advantage);
  }
  const at::Device device = model_.device();
  const Tensor position = model::to_tensor(positions, device);
  const Tensor row = model::to_tensor(rows, device);
  const Tensor cell = model::to_tensor(cells, device);
  const Tensor advantage = model::to_tensor(advantages, device);

  const model::Head head(model_, hidden.index_select(0, position), model::all_rows(adapter_, std::ssize(positions)));
  // One buffer holds the logits, then the probabilities, then the gradient of the logits.
  const Tensor table = head.logits();
  const double scale = 1 / options_.temperature;
  const Tensor logit = table.take(cell) * scale;
  const auto [log_normalizer, entropy] = model_.kernels().softmax(table, scale);

  const Tensor log_ratio = logit - log_normalizer.take(row) - model::to_tensor(sampler_logprobs, device);
  const Tensor ratio = log_ratio.exp();
  const double low = 1 - options_.epsilon;
  const double high = 1 + options_.epsilon_high.value_or(options_.epsilon);
  const Tensor clipped_low = (ratio < low).logical_and(advantage < 0);
  const Tensor clipped_high = (ratio > high).logical_and(advantage > 0);
  const Tensor loss = -(ratio * advantage).minimum(ratio.clamp(low, high) * advantage);
  sums_.add_(at::stack({loss, ratio, log_ratio.expm1() - log_ratio, entropy.take(row), clipped_low.to(at::kFloat),
                        clipped_high.to(at::kFloat)})
                 .sum(1));

  // An unclipped token's loss is its own derivative by the logprob, whose derivative is onehot - probabilities.
  const Tensor weight = loss.masked_fill(clipped_low.logical_or(clipped_high), 0) * (scale / step_tokens_);
  table.mul_(at::zeros_like(entropy).index_add_(0, row, weight, -1).unsqueeze(1));
  table.view(-1).index_add_(0, cell, weight);
  d_hidden.index_copy_(0, position, head.backward(table));
}

metrics::Record GrpoLoss::metrics() const {
  const Tensor host = sums_.cpu();
  const float* sums = host.const_data_ptr<float>();
  metrics::Record record{{"loss", sums[kLoss] / step_tokens_}};
  if (targets_ == 0) return record;
  const auto count = static_cast<double>(targets_);
  record["ratio"] = sums[kRatio] / count;
  record["kl"] = sums[kKl] / count;
  record["entropy"] = sums[kEntropy] / count;
  record["clip_ratio/low_mean"] = sums[kClippedLow] / count;
  record["clip_ratio/high_mean"] = sums[kClippedHigh] / count;
  record["clip_ratio/region_mean"] = (sums[kClippedLow] + sums[kClippedHigh]) / count;
  return record;
}

}  // namespace noria::train
