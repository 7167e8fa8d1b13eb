#pragma once

#include <span>

#include "noria/model/config/config.h"
#include "noria/model/recurrence_plan.h"

// The gated delta rule of model/delta_rule.h. A chunk of tokens is a few matrix products, and a single token is two
// sweeps over the state.
namespace noria::model::cpu {

struct DeltaValues {
  float* mixed;
  float* log_decay;
  float* strength;
};

struct DeltaProblem {
  const DeltaNetSpec& spec;
  std::span<const ChunkTree> trees;
  DeltaValues in;
  float length_epsilon;
};

// `cells` is null in training.
void delta_rule(const DeltaProblem& problem, float* cells, float* out);
// Computes each chunk's state again, so the forward pass keeps none. Children add their states' gradients in order.
void delta_rule_backward(const DeltaProblem& problem, const float* d_out, const DeltaValues& d_in);

}  // namespace noria::model::cpu
