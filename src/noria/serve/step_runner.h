#pragma once

#include <optional>

#include "noria/model/fused/decode_graphs.h"
#include "noria/model/pass.h"
#include "noria/serve/capacity.h"

namespace noria::serve {

// The tensors of a replica, and the forward pass of each step. The model must outlive it.
class StepRunner {
 public:
  StepRunner(const model::Model& model, const Capacity& capacity);

  // Returns the outputs' logits, which are valid until the next step, or undefined if there are none. It does not wait
  // for the device.
  at::Tensor run(const Plan& plan, std::vector<model::AdapterRange> adapters, const model::Outputs& outputs);

 private:
  const model::Model& model_;
  model::KvStore store_;
  model::Arena arena_;
  std::optional<model::DecodeGraphs> graphs_;
};

}  // namespace noria::serve
