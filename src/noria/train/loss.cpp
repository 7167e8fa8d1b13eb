#include "noria/train/loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <set>

#include "noria/base/error.h"
#include "noria/model/tensors.h"

namespace noria::train {
namespace {

using at::Tensor;

// What a token's loss is divided by.
std::int64_t divisor(const LossOptions& options, StepSize step, std::int64_t sample_length) {
  if (options.loss_type == "grpo") return step.samples * sample_length;
  if (options.loss_type == "dr_grpo") return step.samples * options.max_completion_length;
  return step.tokens;
}

}  // namespace

void check_loss(const LossOptions& options) {
  if (!std::set<std::string>{"dapo", "grpo", "dr_grpo", "cispo"}.contains(options.loss_type)) {
    throw BadInput("loss_type \"{}\" is not dapo, grpo, dr_grpo or cispo", options.loss_type);
  }
  if (options.importance_sampling_level != "token" && options.importance_sampling_level != "sequence") {
    throw BadInput("importance_sampling_level \"{}\" is not token or sequence", options.importance_sampling_level);
  }
}

Loss::Loss(const Predictor& policy, LossOptions options, StepSize step)
    : policy_(policy),
      options_(std::move(options)),
      step_(step),
      sums_(at::zeros({kSums}, at::dtype(at::kFloat).device(policy.model.device()))) {}

Loss::Columns Loss::Columns::part(std::int64_t first, std::int64_t count) const {
  const auto cut = [&](const Tensor& x) { return x.defined() ? x.narrow(0, first, count) : x; };
  return {cut(sampler_logprob), cut(advantage), cut(weight), cut(sequence_log_ratio), cut(reference)};
}

Loss::Columns Loss::columns_of(const Tensor& hidden, const MicroBatch& batch, const Tensor& reference) const {
  const auto column = [&](const auto& of) {
    std::vector<decltype(of(batch.targets.front()))> values(batch.targets.size());
    std::ranges::transform(batch.targets, values.begin(), of);
    return model::to_tensor(values, hidden.device());
  };
  Columns columns{
      column([](const Target& t) { return t.sampler_logprob; }), column([](const Target& t) { return t.advantage; }),
      column([&](const Target& t) { return 1 / static_cast<float>(divisor(options_, step_, t.sample_length)); }),
      Tensor(), reference};
  if (options_.importance_sampling_level == "sequence") {
    // A sample's tokens lie in several chunks, so this takes a pass of the head before the one that goes backward.
    const Tensor sample = column([](const Target& t) { return t.sample; });
    const Tensor log_ratio = policy_.logprobs(hidden, batch.targets) - columns.sampler_logprob;
    const auto sums = [&](const Tensor& values) {
      return at::zeros_like(values).index_add_(0, sample, values).take(sample);
    };
    columns.sequence_log_ratio = sums(log_ratio) / sums(at::ones_like(log_ratio));
  }
  return columns;
}

Tensor Loss::backward(const Tensor& hidden, const MicroBatch& batch, const Tensor& reference) {
  const Columns columns = columns_of(hidden, batch, reference);
  Tensor d_hidden = policy_.arena.take(hidden.sizes(), hidden.scalar_type());
  for (const Chunk& chunk : policy_.chunks(batch.targets)) {
    const Predictions predictions(policy_, hidden, chunk);
    const Columns part = columns.part(chunk.targets.data() - batch.targets.data(), std::ssize(chunk.targets));
    chunk.of(d_hidden).copy_(predictions.backward(derive(predictions, part)));
  }
  return d_hidden;
}

Tensor Loss::derive(const Predictions& predictions, const Columns& columns) {
  const Tensor& logprob = predictions.logprobs();
  if (options_.objective == "sft") {
    sums_[kLoss].sub_((logprob * columns.weight).sum());
    sums_[kEntropy].add_(predictions.entropies().sum());
    return -columns.weight;
  }
  const Tensor& advantage = columns.advantage;
  const Tensor log_ratio = logprob - columns.sampler_logprob;
  const Tensor token_ratio = log_ratio.exp();
  const Tensor ratio = columns.sequence_log_ratio.defined() ? columns.sequence_log_ratio.exp() : token_ratio;
  const double epsilon_high = options_.epsilon_high.value_or(options_.epsilon);

  Tensor loss, derivative, clipped_low, clipped_high;
  if (options_.loss_type == "cispo") {
    clipped_high = (ratio > epsilon_high).logical_and(advantage > 0);
    clipped_low = at::zeros_like(clipped_high);
    derivative = -ratio.clamp_max(epsilon_high) * advantage;
    loss = derivative * logprob;
  } else {
    const double low = 1 - options_.epsilon, high = 1 + epsilon_high;
    clipped_low = (ratio < low).logical_and(advantage < 0);
    clipped_high = (ratio > high).logical_and(advantage > 0);
    loss = -(ratio * advantage).minimum(ratio.clamp(low, high) * advantage);
    // An unclipped token's loss is its own derivative. That holds for a sequence's ratio too: each of its n tokens
    // moves it by 1/n, and it stands in n equal terms.
    derivative = loss.masked_fill(clipped_low.logical_or(clipped_high), 0);
  }

  Tensor reference_kl = at::zeros_like(loss);
  if (columns.reference.defined()) {
    const Tensor gap = columns.reference - logprob;
    reference_kl = gap.expm1() - gap;
    const bool corrected = options_.use_bias_correction_kl;
    if (corrected) reference_kl = reference_kl * token_ratio;
    loss = loss + options_.beta * reference_kl;
    derivative = derivative - options_.beta * (corrected ? gap * token_ratio : gap.expm1());
  }
  sums_.add_(at::stack({loss * columns.weight, token_ratio, log_ratio.expm1() - log_ratio, predictions.entropies(),
                        clipped_low.to(at::kFloat), clipped_high.to(at::kFloat), reference_kl})
                 .sum(1));
  return derivative * columns.weight;
}

std::vector<double> Loss::sums() const {
  const Tensor host = sums_.cpu();
  return {host.const_data_ptr<float>(), host.const_data_ptr<float>() + kSums};
}

metrics::Record Loss::metrics(const LossOptions& options, std::span<const double> sums, double targets) {
  metrics::Record record{{"loss", sums[kLoss]}};
  if (targets == 0) return record;
  record["entropy"] = sums[kEntropy] / targets;
  if (options.objective == "sft") return record;
  record["ratio"] = sums[kRatio] / targets;
  record["kl"] = sums[kKl] / targets;
  record["clip_ratio/low_mean"] = sums[kClippedLow] / targets;
  record["clip_ratio/high_mean"] = sums[kClippedHigh] / targets;
  record["clip_ratio/region_mean"] = (sums[kClippedLow] + sums[kClippedHigh]) / targets;
  if (options.beta != 0) record["reference_kl"] = sums[kReferenceKl] / targets;
  return record;
}

}  // namespace noria::train
