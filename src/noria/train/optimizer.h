#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <string>
#include <vector>

#include "noria/metrics/record.h"
#include "noria/train/options.h"
#include "noria/weights/safetensors.h"

namespace noria::train {

// An fp32 tensor that the optimizer updates in place.
struct Trained {
  std::string name;
  at::Tensor value;
  at::Tensor grad;
  // Both are the transpose of the tensor that has this name in files.
  bool transposed = false;

  at::Tensor as_stored(const at::Tensor& x) const { return (transposed ? x.t() : x).contiguous().cpu(); }
};

// The rate of the update that follows `steps` finished ones, as in transformers: a warm-up starts at zero.
double learning_rate_at(const OptimizerOptions& options, std::int64_t steps);

// AdamW with gradient clipping. As in transformers, biases and norms do not decay.
class Optimizer {
 public:
  Optimizer(std::vector<Trained> trained, OptimizerOptions options);

  void zero_grad();
  // Returns `grad_norm` and `learning_rate`. Throws, with nothing changed, if the gradient is not finite.
  metrics::Record step();

  std::int64_t steps() const { return steps_; }
  const std::vector<Trained>& trained() const { return trained_; }
  // Writes NAME.exp_avg and NAME.exp_avg_sq as safetensors, with the step count in the metadata.
  void save(const std::filesystem::path& path) const;
  // The same with each NAME itself. Another thread may call it during anything but step().
  void write_state(const ByteSink& sink) const { write(sink, true); }
  // Throws Corrupt unless the file has exactly the tensors that write_state() gives.
  void restore(const Safetensors& state);

 private:
  // Each one's tensor under its name in files.
  std::vector<Trained> state(bool with_values) const;
  void write(const ByteSink& sink, bool with_values) const;

  std::vector<Trained> trained_;
  OptimizerOptions options_;
  std::vector<at::Tensor> means_, squares_;
  std::int64_t steps_ = 0;
};

}  // namespace noria::train
