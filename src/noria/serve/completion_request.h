#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "noria/serve/job.h"
#include "noria/serve/options.h"

namespace noria::serve {

// What a request is checked against.
struct ModelLimits {
  std::int64_t vocab_size = 0;
  std::int64_t max_model_len = 0;
  // The first is the primary one.
  Tokens eos_tokens;
};

// A checked body of POST /v1/completions.
struct CompletionRequest {
  std::optional<std::string> model;
  std::optional<Version> min_version;
  std::vector<Tokens> prompts;
  std::int64_t n = 1;
  // All that the choices have in common: no prompt, adapter or callback yet.
  Job job;
  bool logprobs = false;
  bool return_token_ids = false;
  bool stream = false;
  bool stream_usage = false;
};

// Throws BadInput naming the field. Like vLLM it ignores unknown fields, but it refuses those of vLLM's that would
// change the output and are not implemented.
CompletionRequest parse_completion_request(std::string_view body, const ModelLimits& limits, const TextCodec& text);

}  // namespace noria::serve
