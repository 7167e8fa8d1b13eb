#pragma once

#include <cstdint>
#include <vector>

#include "noria/base/layout.h"
#include "noria/run/sequences.h"

namespace noria::run {

// A sampled token to learn from, predicted by the hidden state at `position` in the micro-batch.
struct Target {
  std::int64_t position;
  Token token;
  float sampler_logprob;
  float advantage;
  // Which of the micro-batch's samples it belongs to, and how many targets that has.
  std::int64_t sample, sample_length;
};

// The input of one forward and backward pass.
struct MicroBatch {
  Layout layout;
  // By position. Samples that share a prefix share its positions.
  std::vector<Target> targets;
  // Their distinct positions.
  std::vector<std::int64_t> positions;
  std::int64_t samples = 0;
};

// Lays the samples out as prefix trees, so that within a micro-batch every shared prefix is computed once: the system
// prompt, each group's prompt, and the turns or tokens that its samples have in common. A group is split only if it
// does not fit a micro-batch of its own, and only a micro-batch with a single path exceeds the budget. Without
// `share_prefixes` each sample is a span of its own.
std::vector<MicroBatch> pack(const Forest& forest, std::int64_t token_budget, bool share_prefixes = true);

}  // namespace noria::run
