#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "noria/model/config/config.h"
#include "noria/model/recurrence_plan.h"

namespace noria::model {

// The gated delta rule. Each value head has a state S[key_dim, value_dim], and for each token
//   S *= exp(log_decay);  S += k^T sigmoid(strength) (v - k S);  out = q S / sqrt(key_dim)
// where q and k are first scaled to a length of 1.
struct DeltaInputs {
  // [tokens, DeltaNetSpec::width()]: every head's query, then the keys, then the values.
  at::Tensor mixed;
  // Both are fp32 [tokens, value_heads].
  at::Tensor log_decay, strength;
};

struct DeltaRule {
  const DeltaNetSpec& spec;
  std::span<const ChunkTree> trees;
  DeltaInputs in;
};

// Added to the squared length of a query or key.
inline constexpr float kLengthEpsilon = 1e-6F;

// By ATen, for any device, as Kernels has them.
void portable_delta_rule(const DeltaRule& rule, const at::Tensor& cells, const at::Tensor& out);
void portable_delta_rule_backward(const DeltaRule& rule, const at::Tensor& d_out, const DeltaInputs& d_in);

}  // namespace noria::model
