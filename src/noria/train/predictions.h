#pragma once

#include <span>
#include <vector>

#include "noria/model/pass.h"
#include "noria/train/packing.h"

namespace noria::train {

// Weights to predict with, at the sampling temperature. The adapter is null for the model's own.
struct Predictor {
  const model::Model& model;
  const model::Adapter* adapter;
  double temperature;
  model::Arena& arena;

  // A row's logits never exist at once: the head takes this many positions at a time.
  std::int64_t chunk_positions() const { return model.device().is_cpu() ? 384 : 2048; }
  std::vector<std::span<const Target>> chunks(std::span<const Target> targets) const;
  // Of each target, with no backward pass.
  at::Tensor logprobs(const at::Tensor& hidden, std::span<const Target> targets) const;
};

// The output head on one chunk of targets.
class Predictions {
 public:
  Predictions(const Predictor& predictor, const at::Tensor& hidden, std::span<const Target> targets);

  // One value for each target.
  const at::Tensor& logprobs() const { return logprobs_; }
  at::Tensor entropies() const { return entropy_.take(places_.rows); }
  // Fills these positions of `d_hidden`. Call it once.
  void backward(const at::Tensor& d_logprobs, const at::Tensor& d_hidden) const;

 private:
  // The distinct positions in the row, and for each target its row and its cell in the table.
  struct Places {
    at::Tensor positions, rows, cells;
  };
  static Places places_of(const model::Model& model, std::span<const Target> targets);

  double scale_;
  Places places_;
  model::Head head_;
  // The logits, then the probabilities, then the gradient of the logits.
  at::Tensor table_;
  at::Tensor logprobs_, entropy_;
};

}  // namespace noria::train
