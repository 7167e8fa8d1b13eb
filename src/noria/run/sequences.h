#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "noria/rollout/batch.h"

namespace noria::run {

// The sampler's experts for the inputs from `first` to `end`.
struct RouteRun {
  std::int64_t first, end;
  std::span<const std::int16_t> experts;
};

// A sample, or one branch of it, as the model reads it. Its last token predicts nothing, and is left out.
struct Sequence {
  Tokens inputs;
  // For each sampled token from `first` on, the place in `inputs` that predicts it.
  std::vector<std::size_t> predictors;
  const rollout::Sample* sample;
  std::size_t first = 0;
  std::vector<RouteRun> routes{};
};

// Groups of sequences, none of them empty, sorted so that neighbours share the longest prefixes.
using Forest = std::vector<std::vector<Sequence>>;

// Of a whole step, on all ranks, with the samples that have zero advantage.
struct StepSize {
  std::int64_t samples = 0, tokens = 0;
};
StepSize size_of(std::span<const rollout::Group> groups);

// The groups must outlive the result. Samples with zero advantage are left out unless `all` is set.
Forest sort_samples(std::span<const rollout::Group> groups, bool all);

// Tokens of `next` that a micro-batch does not have yet if `previous` was its last sequence.
std::int64_t new_tokens(const Tokens& previous, const Tokens& next);

// The multiplications of a forward pass: for a token in the layers, for a query that meets a key, and for the head.
struct Cost {
  double token = 1, pair = 0, target = 0;

  // Of that many tokens at the end of a sequence of this length, without the head.
  double of_run(std::int64_t tokens, std::int64_t length) const {
    return static_cast<double>(tokens) * (token + pair * static_cast<double>(2 * length - tokens + 1) / 2);
  }
};

// One rank's part. The parts are consecutive, so that a cut repeats only one prefix, and the costliest is as cheap as
// such parts allow.
Forest share_of(Forest forest, int rank, int ranks, const Cost& cost);

}  // namespace noria::run
