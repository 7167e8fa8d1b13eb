#pragma once

#include <vector>

#include "noria/model/arena.h"
#include "noria/model/kernels.h"

namespace noria::model {

// The final norm and the output layer, on the rows whose next token matters. Results are valid while it lives.
class Head {
 public:
  Head(const Model& model, at::Tensor hidden, std::vector<AdapterRange> adapters, Arena& arena);

  // In fp32, which keeps a logprob from moving by the 0.06 that a logit of 20 loses in bf16.
  at::Tensor logits() const;
  void write_logits(const at::Tensor& out) const;
  // From a gradient in the compute type, which it may overwrite, returns that of the hidden rows.
  at::Tensor backward(const at::Tensor& d_logits) const;

 private:
  void write_uncapped(const at::Tensor& out) const;

  const Model& model_;
  AdapterRows adapters_;
  Arena& arena_;
  Arena::Scope scope_;
  at::Tensor hidden_, normed_;
};

}  // namespace noria::model
