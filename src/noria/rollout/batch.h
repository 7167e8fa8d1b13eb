#pragma once

#include <cstdint>
#include <vector>

#include "noria/base/types.h"
#include "noria/metrics/record.h"

namespace noria::rollout {

// Tokens that the model read but did not sample: an episode's opening, or an environment's reply.
struct Insertion {
  // The index of the sampled token that follows them.
  std::size_t before = 0;
  Tokens tokens{};
  // How many of the tokens so far, read or sampled, the model no longer sees. If there are any, a branch starts here.
  std::size_t dropped = 0;
  std::vector<std::int16_t> dropped_routes{};  // Of those tokens, as far as they are known.
};

// The experts that the sampler chose for the first tokens that it read, from the start of the prompt: `width` for each.
struct Routes {
  std::int64_t width = 0;
  std::vector<std::int16_t> experts{};

  std::int64_t tokens() const { return width == 0 ? 0 : std::ssize(experts) / width; }
};

// One completion, or all the turns of an episode. The three vectors have one entry for each generated token, the stop
// token included. A masked sample has none, and no advantage: it counts only in a mean over samples.
struct Sample {
  Tokens tokens{};
  std::vector<float> logprobs{};  // The sampler's.
  std::vector<Version> versions{};
  double reward = 0;
  double advantage = 0;
  bool truncated = false;               // Ended by the length limit.
  std::vector<Insertion> insertions{};  // In order. They come after the group's prompt, which may then be empty.
  // Under top_p, top_k or min_p, the tokens that each generated one was drawn from. Its logprob is among them.
  std::vector<Tokens> candidates{};
  Routes routes{};  // Of the last branch.
  // If there are any, each token's advantage is `advantage` times its own entry.
  std::vector<float> token_advantages{};
};

// Failed and unscored samples are left out, so a group may have fewer than num_generations, or none. Samples with zero
// advantage are kept: their tokens count in the token mean.
struct Group {
  std::int64_t prompt_id = 0;
  Tokens prompt{};
  std::vector<Sample> samples{};
};

// What one optimizer step trains on. It has no tokens at all if the rewards scored nothing.
struct Batch {
  std::vector<Group> groups{};
  metrics::Record metrics{};
  // Since the previous batch, the prompts that are used up because all their samples, or their rewards, failed.
  std::vector<std::int64_t> failed_prompts{};
};

}  // namespace noria::rollout
