#include "noria/train/predictions.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "noria/model/tensors.h"

namespace noria::train {

using at::Tensor;

namespace {

model::Kernels::Targets on_device(std::span<const Target> targets, at::Device device) {
  std::vector<std::int64_t> rows, tokens, starts;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (i == 0 || targets[i].position != targets[i - 1].position) starts.push_back(std::ssize(rows));
    rows.push_back(std::ssize(starts) - 1);
    tokens.push_back(targets[i].token);
  }
  starts.push_back(std::ssize(rows));
  return {model::to_tensor(rows, device), model::to_tensor(tokens, device), model::to_tensor(starts, device)};
}

}  // namespace

std::vector<Chunk> Predictor::chunks(std::span<const Target> targets) const {
  std::vector<std::size_t> starts;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (i == 0 || targets[i].position != targets[i - 1].position) starts.push_back(i);
  }
  const std::int64_t positions = std::ssize(starts), count = (positions + chunk_positions() - 1) / chunk_positions();
  starts.push_back(targets.size());
  std::vector<Chunk> chunks;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t first = i * positions / count, end = (i + 1) * positions / count;
    chunks.push_back({targets.subspan(starts[first], starts[end] - starts[first]), first, end - first});
  }
  return chunks;
}

Tensor Predictor::logprobs(const Tensor& hidden, std::span<const Target> targets) const {
  std::vector<Tensor> parts;
  for (const Chunk& chunk : chunks(targets)) parts.push_back(Predictions(*this, hidden, chunk).logprobs());
  return at::cat(parts);
}

Predictions::Predictions(const Predictor& predictor, const Tensor& hidden, const Chunk& chunk)
    : model_(predictor.model),
      scale_(1 / predictor.temperature),
      targets_(on_device(chunk.targets, model_.device())),
      head_(model_, chunk.of(hidden), model::all_rows(predictor.adapter, chunk.positions), predictor.arena),
      table_(head_.logits()) {
  if (!chunk.targets.front().candidates.empty()) {
    logprobs_ = truncated_.emplace(table_, scale_, chunk.targets).logprobs();
    return;
  }
  const Tensor logits = table_.take(targets_.tokens.add(targets_.rows, table_.size(1))) * scale_;
  stats_ = model_.kernels().softmax(table_, scale_);
  logprobs_ = logits - stats_.log_normalizer.take(targets_.rows);
}

Tensor Predictions::backward(const Tensor& d_logprobs) const {
  if (truncated_) {
    truncated_->backward(table_, d_logprobs * scale_);
    return head_.backward(table_.to(model_.compute_type()));
  }
  return head_.backward(
      model_.kernels().softmax_backward(table_, scale_, stats_, targets_, d_logprobs * scale_, model_.compute_type()));
}

}  // namespace noria::train
