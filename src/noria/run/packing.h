#pragma once

#include <cstdint>
#include <span>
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
  // Which of the micro-batch's sequences it belongs to, and how many targets the whole sample has, on all branches.
  std::int64_t sample, sample_length;
  // The tokens that it was drawn from, itself included, which the sample owns. Empty if that is the whole vocabulary,
  // and then so for every target of the step.
  std::span<const Token> candidates{};
};

// The input of one forward and backward pass.
struct MicroBatch {
  Layout layout;
  // By position. Samples that share a prefix share its positions.
  std::vector<Target> targets;
  // Their distinct positions.
  std::vector<std::int64_t> positions;
  // One with several branches counts where its first lies.
  std::int64_t samples = 0;
  // Empty, or Learner::route_width() experts for each token of the layout, and -1 where no sample knows them. Where
  // samples share a position, the first that knows them decides. Nothing has compared them with the number of experts.
  std::vector<std::int16_t> routes;
};

// Lays the samples out as prefix trees, so that within a micro-batch every shared prefix is computed once: the system
// prompt, each group's prompt, and the turns or tokens that its samples have in common. A group is split only if it
// does not fit a micro-batch of its own, and only a micro-batch with a single path exceeds the budget. Without
// `share_prefixes` each sample is a span of its own.
std::vector<MicroBatch> pack(const Forest& forest, std::int64_t token_budget, bool share_prefixes = true);

}  // namespace noria::run
