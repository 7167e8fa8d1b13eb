#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "noria/run/learner.h"
#include "noria/run/update_rules.h"
#include "noria/train/ranks.h"
#include "noria/train/trainables.h"

namespace noria::train {

// AdamW with gradient clipping, on the tensors that this rank holds. As in transformers, biases and norms do not decay.
class Optimizer {
 public:
  Optimizer(Trainables trainables, run::OptimizerOptions options, Ranks& ranks);

  // Returns `grad_norm` and `learning_rate`. Throws NotFinite, with nothing changed, as Learner::update() does.
  metrics::Record step();
  std::int64_t steps() const { return steps_; }

  // Brings the state to rank 0. The ranks that own tensors call it too.
  run::LearnerState gather() const;
  // Throws Corrupt unless these are exactly the tensors of gather(), sorted by name.
  void check(std::span<const TensorView> tensors) const;
  // Every rank calls it: rank 0 with checked tensors, and the others with none.
  void scatter(std::int64_t steps, std::span<const TensorView> tensors);

 private:
  std::vector<Trained> parts() const;
  double largest_weight() const;

  Trainables trainables_;
  run::OptimizerOptions options_;
  run::OverflowGuard guard_;
  Ranks& ranks_;
  std::vector<at::Tensor> means_, squares_;
  std::atomic<std::int64_t> steps_ = 0;
};

}  // namespace noria::train
