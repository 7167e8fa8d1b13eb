#include "noria/train/predictions.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <utility>

#include "noria/model/tensors.h"

namespace noria::train {

using at::Tensor;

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

Predictions::Places Predictions::places_of(const model::Model& model, std::span<const Target> targets) {
  std::vector<std::int64_t> rows, cells;
  for (std::int64_t row = -1, position = -1; const Target& target : targets) {
    if (std::exchange(position, target.position) != target.position) ++row;
    rows.push_back(row);
    cells.push_back(row * model.config().vocab_size + target.token);
  }
  const at::Device device = model.device();
  return {model::to_tensor(rows, device), model::to_tensor(cells, device)};
}

Predictions::Predictions(const Predictor& predictor, const Tensor& hidden, const Chunk& chunk)
    : scale_(1 / predictor.temperature),
      places_(places_of(predictor.model, chunk.targets)),
      head_(predictor.model, chunk.of(hidden), model::all_rows(predictor.adapter, chunk.positions), predictor.arena),
      table_(head_.logits()) {
  const Tensor logits = table_.take(places_.cells) * scale_;
  const auto [log_normalizer, entropy] = predictor.model.kernels().softmax(table_, scale_);
  logprobs_ = logits - log_normalizer.take(places_.rows);
  entropy_ = entropy;
}

// The derivative of a logprob by the scaled logits is onehot - probabilities.
Tensor Predictions::backward(const Tensor& d_logprobs) const {
  const Tensor weights = d_logprobs * scale_;
  table_.mul_(at::zeros_like(entropy_).index_add_(0, places_.rows, weights, -1).unsqueeze(1));
  table_.view(-1).index_add_(0, places_.cells, weights);
  return head_.backward(table_);
}

}  // namespace noria::train
