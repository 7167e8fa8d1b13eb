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
  std::int64_t route_width = 0;
};

// POST /v1/completions, /v1/chat/completions and /inference/v1/generate.
enum class Protocol : std::uint8_t { kText, kChat, kTokens };

// A checked body of one of those.
struct CompletionRequest {
  Protocol protocol = Protocol::kText;
  // Only for a chat in which the model may call tools.
  std::function<AnswerReader()> make_reader;
  // Only for kTokens, whose client may choose it.
  std::optional<std::string> id;
  std::optional<std::string> model;
  std::optional<Version> min_version;
  std::vector<Tokens> prompts;
  std::int64_t n = 1;
  // All that the choices have in common: no prompt, adapter or callback yet.
  Job job;
  std::vector<std::string> stop_strings;
  bool include_stop_string = false;
  bool logprobs = false;
  bool tokens_as_ids = false;
  bool return_token_ids = false;
  bool stream = false;
  bool stream_usage = false;
};

// These throw BadInput naming the field. Like vLLM they ignore unknown fields, but they refuse those of vLLM's that
// would change the output and are not implemented.
CompletionRequest parse_completion_request(std::string_view body, const ModelLimits& limits, const TextCodec& text);
CompletionRequest parse_chat_request(const std::string& body, const ModelLimits& limits, const TextCodec& text);
CompletionRequest parse_tokens_request(std::string_view body, const ModelLimits& limits, const TextCodec& text);

}  // namespace noria::serve
