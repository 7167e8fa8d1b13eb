#include "noria/serve/completion_request.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>

#include "noria/base/candidates.h"
#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/serve/fields.h"

namespace noria::serve {
namespace {

using nlohmann::json;

constexpr std::int64_t kMaxPrompts = 1024;
constexpr std::int64_t kMaxChoices = 16384;
constexpr std::int64_t kMaxPromptTokens = 1 << 25;  // Over all choices.
constexpr std::int64_t kMaxRouteIds = 1 << 26;  // Likewise. In base64 they fit the largest body that a client takes.
constexpr std::int64_t kMaxLogprobs = 20;
constexpr std::int64_t kMaxPromptLogprobs = 1 << 21;  // Over all choices.
constexpr std::size_t kMaxSaltBytes = 256;
constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 1024;
constexpr std::int64_t kAny = std::numeric_limits<std::int64_t>::max();

template <class T>
T bounded(const json& body, const char* name, T fallback, T low, T high) {
  const T value = field<T>(body, name).value_or(fallback);
  if (value < low) throw BadInput("{} must be at least {}, got {}", name, low, value);
  if (value > high) throw BadInput("{} must be at most {}, got {}", name, high, value);
  return value;
}

Tokens parse_tokens(const json& ids, const char* name, const ModelLimits& limits) {
  if (!ids.is_array()) throw BadInput("{} must be an array of token ids", name);
  Tokens tokens;
  tokens.reserve(ids.size());
  for (const json& id : ids) {
    if (!id.is_number_integer()) throw BadInput("{} must hold only token ids", name);
    if (const auto value = id.get<std::int64_t>(); value < 0 || value >= limits.vocab_size) {
      throw BadInput("Token id {} is out of vocabulary", id.dump());
    }
    tokens.push_back(id.get<Token>());
  }
  return tokens;
}

std::vector<Tokens> parse_prompts(const json& body, const ModelLimits& limits, const TextCodec& text) {
  const auto one = [&](const json& prompt) {
    if (!prompt.is_string()) return parse_tokens(prompt, "prompt", limits);
    if (!text.encode) throw BadInput("this model has no tokenizer.json, so the prompt must be token ids");
    return parse_tokens(text.encode(prompt.get<std::string>()), "prompt", limits);
  };
  if (!body.contains("prompt")) throw BadInput("prompt is required");
  const json& prompt = body["prompt"];
  if (!prompt.is_array() || prompt.empty() || prompt[0].is_number()) return {one(prompt)};
  if (std::ssize(prompt) > kMaxPrompts) throw BadInput("prompt holds more than {} prompts", kMaxPrompts);
  std::vector<Tokens> prompts;
  for (const json& each : prompt) prompts.push_back(one(each));
  return prompts;
}

Sampling parse_sampling(const json& body) {
  Sampling s;
  s.temperature = bounded(body, "temperature", s.temperature, 0.0, 2.0);
  s.top_p = bounded(body, "top_p", s.top_p, 0.0, 1.0);
  s.top_k = bounded<std::int64_t>(body, "top_k", s.top_k, -1, kAny);
  s.min_p = bounded(body, "min_p", s.min_p, 0.0, 1.0);
  s.repetition_penalty = field<double>(body, "repetition_penalty").value_or(s.repetition_penalty);
  if (s.top_p == 0) throw BadInput("top_p must be above 0");
  if (s.repetition_penalty <= 0) throw BadInput("repetition_penalty must be above 0");
  thread_local std::mt19937_64 unseeded{std::random_device()()};
  s.seed = field<std::int64_t>(body, "seed").value_or(unseeded());
  return s;
}

std::vector<std::string> parse_stops(const json& body, const TextCodec& text) {
  const json given = body.value("stop", json());
  if (given.is_null() || (given.is_string() && given.get_ref<const std::string&>().empty())) return {};
  std::vector<std::string> stops;
  for (const json& stop : given.is_array() ? given : json::array({given})) {
    if (!text.decode) throw BadInput("this model has no tokenizer.json, so stop is not supported; use stop_token_ids");
    if (stop.is_string()) stops.push_back(stop.get<std::string>());
    if (!stop.is_string() || stops.size() > kMaxStops || stops.back().empty() || stops.back().size() > kMaxStopBytes) {
      throw BadInput("stop must be at most {} strings of 1 to {} bytes", kMaxStops, kMaxStopBytes);
    }
  }
  return stops;
}

void refuse_unimplemented(const json& body) {
  // The default response_format, which some clients spell out.
  static const json plain_text = json::object({{"type", "text"}});
  for (const char* name : {"chat_template", "functions", "echo", "suffix", "logit_bias", "presence_penalty",
                           "frequency_penalty", "use_beam_search", "allowed_token_ids", "bad_words",
                           "structured_outputs", "response_format", "prompt_embeds", "truncate_prompt_tokens"}) {
    const json& value = body.contains(name) ? body[name] : json();
    const bool unset =
        value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty() || value == false || value == 0;
    if (!unset && value != plain_text) throw BadInput("{} is not supported by this server", name);
  }
}

// Nothing if the model has no routes, or if the reply could hold too many. It is of use without them.
std::optional<std::int64_t> parse_routes_from(const json& body, const CompletionRequest& request,
                                              const ModelLimits& limits) {
  if (!field<std::int64_t>(body, "routes_from")) return std::nullopt;
  std::int64_t from = 0, tokens = 0;
  for (const Tokens& prompt : request.prompts) {
    from = bounded<std::int64_t>(body, "routes_from", 0, 0, std::ssize(prompt) - 1);
    tokens += std::ssize(prompt) - from + request.job.max_tokens;
  }
  if (limits.route_width == 0 || tokens > kMaxRouteIds / limits.route_width / request.n) return std::nullopt;
  return from;
}

void parse_prompt_logprobs(const json& body, CompletionRequest& request) {
  if (!field<std::int64_t>(body, "prompt_logprobs")) return;
  if (request.stream) throw BadInput("prompt_logprobs are not available with stream");
  const auto top = bounded<std::int64_t>(body, "prompt_logprobs", 0, 0, kMaxLogprobs);
  const auto from = bounded<std::int64_t>(body, "prompt_logprobs_from", 1, 1, kAny);
  std::int64_t tokens = 0;
  for (const Tokens& prompt : request.prompts) tokens += std::max<std::int64_t>(0, std::ssize(prompt) - from);
  if (tokens * request.n * (top + 1) > kMaxPromptLogprobs)
    throw BadInput("prompt_logprobs asks for over {} logprobs", kMaxPromptLogprobs);
  request.job.sampling.prompt_logprobs = top;
  request.job.scored_from = from;
}

std::int64_t room_after(const Tokens& prompt, const ModelLimits& limits) {
  return std::max<std::int64_t>(1, limits.max_model_len - std::ssize(prompt));
}

// The fields that all routes have.
CompletionRequest parse_request(const json& body, std::vector<Tokens> prompts, std::int64_t default_max_tokens,
                                const ModelLimits& limits, const TextCodec& text) {
  refuse_unimplemented(body);
  CompletionRequest request;
  request.model = field<std::string>(body, "model");
  request.min_version = field<std::int64_t>(body, "min_version");
  request.prompts = std::move(prompts);
  request.n = bounded<std::int64_t>(body, "n", 1, 1, kMaxChoices / std::ssize(request.prompts));
  request.stop_strings = parse_stops(body, text);
  request.include_stop_string = field<bool>(body, "include_stop_str_in_output").value_or(false);
  request.tokens_as_ids = field<bool>(body, "return_tokens_as_token_ids").value_or(false);
  request.return_token_ids = field<bool>(body, "return_token_ids").value_or(false);
  request.stream = field<bool>(body, "stream").value_or(false);
  request.stream_usage =
      body.contains("stream_options") && field<bool>(body["stream_options"], "include_usage").value_or(false);

  Job& job = request.job;
  job.sampling = parse_sampling(body);
  job.max_tokens = bounded<std::int64_t>(body, "max_tokens", default_max_tokens, 1, kAny);
  job.min_tokens = bounded<std::int64_t>(body, "min_tokens", 0, 0, job.max_tokens);
  job.cache_salt = field<std::string>(body, "cache_salt").value_or("");
  if (job.cache_salt.size() > kMaxSaltBytes) throw BadInput("cache_salt is longer than {} bytes", kMaxSaltBytes);
  if (const json ids = body.value("stop_token_ids", json()); !ids.is_null())
    job.stop_tokens = parse_tokens(ids, "stop_token_ids", limits);
  if (!field<bool>(body, "ignore_eos").value_or(false)) {
    job.stop_tokens.insert(job.stop_tokens.end(), limits.eos_tokens.begin(), limits.eos_tokens.end());
  }

  std::int64_t prompt_tokens = 0;
  for (const Tokens& prompt : request.prompts) {
    if (prompt.empty()) throw BadInput("the prompt is empty");
    if (job.max_tokens > limits.max_model_len - std::ssize(prompt)) {
      throw BadInput("This model's maximum context length is {} tokens, but the prompt has {} and max_tokens is {}",
                     limits.max_model_len, prompt.size(), job.max_tokens);
    }
    prompt_tokens += std::ssize(prompt) + std::ssize(job.stop_tokens);
  }
  if (prompt_tokens * request.n > kMaxPromptTokens)
    throw BadInput("n times the prompts is over {} tokens", kMaxPromptTokens);
  job.routes_from = parse_routes_from(body, request, limits);
  parse_prompt_logprobs(body, request);
  return request;
}

}  // namespace

CompletionRequest parse_completion_request(std::string_view text_body, const ModelLimits& limits,
                                           const TextCodec& text) {
  const json body = net::parse_json_object(text_body);
  CompletionRequest request = parse_request(body, parse_prompts(body, limits, text), Job().max_tokens, limits, text);
  request.logprobs = field<std::int64_t>(body, "logprobs").has_value();
  request.job.sampling.logprobs = bounded<std::int64_t>(body, "logprobs", 0, 0, kMaxLogprobs);
  return request;
}

CompletionRequest parse_chat_request(const std::string& text_body, const ModelLimits& limits, const TextCodec& text) {
  json body = net::parse_json_object(text_body);
  if (!text.encode_chat) throw BadInput("this model has no tokenizer.json, so it cannot take messages");
  if (!body["messages"].is_array() || body["messages"].empty()) throw BadInput("messages must be a list of messages");
  if (field<std::int64_t>(body, "max_completion_tokens")) body["max_tokens"] = body["max_completion_tokens"];
  const Tokens prompt = parse_tokens(text.encode_chat(text_body), "messages", limits);
  CompletionRequest request = parse_request(body, {prompt}, room_after(prompt, limits), limits, text);
  request.protocol = Protocol::kChat;
  if (!body["tools"].empty() && body["tool_choice"] != "none") request.make_reader = text.read_calls(text_body, prompt);
  request.logprobs = field<bool>(body, "logprobs").value_or(false);
  request.job.sampling.logprobs = bounded<std::int64_t>(body, "top_logprobs", 0, 0, kMaxLogprobs);
  return request;
}

CompletionRequest parse_tokens_request(std::string_view text_body, const ModelLimits& limits, const TextCodec& text) {
  json body = net::parse_json_object(text_body);
  for (const char* name : {"features", "content_parts"}) {
    if (!body[name].empty()) throw BadInput("{} is not supported by this server, which takes only text", name);
  }
  if (field<std::string>(body, "output_mode").value_or("tokens") != "tokens")
    throw BadInput("output_mode must be tokens on this server");
  const Tokens prompt = parse_tokens(body["token_ids"], "token_ids", limits);
  const json sampling = body["sampling_params"];
  if (!sampling.is_object()) throw BadInput("sampling_params must be an object");
  body.update(sampling);
  CompletionRequest request = parse_request(body, {prompt}, room_after(prompt, limits), limits, text);
  request.protocol = Protocol::kTokens;
  request.id = field<std::string>(body, "request_id");
  request.tokens_as_ids = true;
  Sampling& s = request.job.sampling;
  s.reports_candidates = s.truncates() && s.top_k > 0 && s.top_k <= kMaxCandidates;
  request.logprobs = field<std::int64_t>(body, "logprobs").has_value();
  request.job.sampling.logprobs = bounded<std::int64_t>(body, "logprobs", 0, 0, kMaxLogprobs);
  return request;
}

}  // namespace noria::serve
