#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "noria/model/layout.h"
#include "noria/rollout/batch.h"

namespace noria::train {

// A sampled token to learn from, predicted by the hidden state at `position` in the row.
struct Target {
  std::int64_t position;
  Token token;
  float sampler_logprob;
  float advantage;
};

// The input of one forward and backward pass.
struct Row {
  model::Layout layout;
  // By position. Samples that share a prefix share its positions.
  std::vector<Target> targets;
  std::int64_t samples = 0;
};

// Lays the samples out as prefix trees, so that within a row every shared prefix is computed once: the template, each
// group's prompt, and any start that its completions have in common. Samples with zero advantage are left out, and so
// is each sample's last token, which predicts nothing. A group is split only if it does not fit a row of its own, and
// only a row with a single path exceeds the budget.
std::vector<Row> pack(std::span<const rollout::Group> groups, std::int64_t token_budget);

}  // namespace noria::train
