#pragma once

#include <string>
#include <utility>
#include <vector>

#include "noria/base/error.h"
#include "noria/metrics/record.h"
#include "noria/train/options.h"
#include "noria/train/ranks.h"
#include "noria/train/trainables.h"
#include "noria/weights/safetensors.h"

namespace noria::train {

class NotFinite : public Error {
 public:
  using Error::Error;
};

// The rate of the update that follows `steps` finished ones, as in transformers: a warm-up starts at zero.
double learning_rate_at(const OptimizerOptions& options, std::int64_t steps);

// Host tensors under their names in files, the same for any number of ranks. They may be the optimizer's own.
struct OptimizerState {
  std::int64_t steps;
  std::vector<std::pair<std::string, at::Tensor>> tensors;

  // As safetensors, with the step count in the metadata.
  void write(const ByteSink& sink) const;
};

// AdamW with gradient clipping, on the tensors that this rank holds. As in transformers, biases and norms do not decay.
class Optimizer {
 public:
  Optimizer(Trainables trainables, OptimizerOptions options, Ranks& ranks);

  // Returns `grad_norm` and `learning_rate`. Throws NotFinite, with nothing changed, if the gradient is so.
  metrics::Record step();
  std::int64_t steps() const { return steps_; }

  // Brings NAME.exp_avg, NAME.exp_avg_sq and perhaps NAME itself to rank 0. The ranks that own tensors call it too.
  OptimizerState gather(bool with_values) const;
  // Throws Corrupt unless the file has exactly the tensors of gather(true).
  void check(const Safetensors& file) const;
  // Every rank calls it: rank 0 with a checked file, and the others with null.
  void scatter(const Safetensors* file);

 private:
  std::vector<Trained> parts(bool with_values) const;

  Trainables trainables_;
  OptimizerOptions options_;
  Ranks& ranks_;
  std::vector<at::Tensor> means_, squares_;
  std::int64_t steps_ = 0;
};

}  // namespace noria::train
