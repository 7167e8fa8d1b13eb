#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "noria/serve/options.h"
#include "noria/serve/sampler.h"

// The `logprobs` of a choice, in the form of each route.
namespace noria::serve {

struct Spelling {
  const TextCodec& text;
  bool as_ids = false;

  std::string operator()(Token token) const;
};

// `offset` counts the characters of the tokens before these, and is advanced.
nlohmann::json completion_logprobs(std::span<const Sampled> tokens, const Spelling& spell, std::size_t& offset);
nlohmann::json chat_logprobs(std::span<const Sampled> tokens, const Spelling& spell);
// For each token of a prompt, of which the last have been scored: null, or the logprobs by token id.
nlohmann::json prompt_logprobs(std::size_t length, std::span<const Sampled> scored, const Spelling& spell);

}  // namespace noria::serve
