#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "noria/base/types.h"

namespace noria::serve {

// The names, meanings and defaults are vLLM's.
struct Sampling {
  double temperature = 1;
  double top_p = 1;
  std::int64_t top_k = 0;
  double min_p = 0;
  double repetition_penalty = 1;
  std::uint64_t seed = 0;
  // How many of the likeliest tokens to report.
  std::int64_t logprobs = 0;
  // The same for each token of the prompt.
  std::int64_t prompt_logprobs = 0;
  // Whether to report the candidates, which needs truncates().
  bool reports_candidates = false;

  bool is_greedy() const { return temperature < 1e-5; }
  bool truncates() const { return !is_greedy() && (top_k > 0 || top_p < 1 || min_p > 0); }
};

struct Sampled {
  Token token = 0;
  float logprob = 0;
  std::vector<std::pair<Token, float>> top;
  // The tokens that it was drawn from, in rising order.
  Tokens candidates{};
  // Only from score(): how many tokens are at least as likely.
  std::int64_t rank = 0;
};

// The arguments of sample().
struct SampleRequest {
  const Sampling& sampling;
  std::span<const Token> history, banned;
  // Asks for score() of this token instead, with the sampling's prompt_logprobs.
  std::optional<Token> given{};
};

// The random number of a draw, from 0 to below 1.
double uniform(std::uint64_t seed, std::size_t position);

// Draws the token that follows `history`, never one of `banned`, and overwrites the logits. Logprobs are those of the
// distribution drawn from, after temperature and truncation; greedy decoding reports them at temperature 1.
// The draw depends on the seed and the history's length alone, not on what else is in the batch.
// Returns nothing if the logits are not finite.
std::optional<Sampled> sample(std::span<float> logits, const Sampling& sampling, std::span<const Token> history,
                              std::span<const Token> banned);

// The token's logprob at temperature 1 with nothing cut off, and the `top` likeliest. It overwrites the logits, and
// returns nothing if they are not finite.
std::optional<Sampled> score(std::span<float> logits, Token token, std::int64_t top);

}  // namespace noria::serve
