#include "noria/rollout/completion.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "noria/base/candidates.h"
#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/net/base64.h"

namespace noria::rollout {
namespace {

using nlohmann::json;

// Rounding can take a logprob just above 0. More than that means the server returns logits.
constexpr double kLargestLogprob = 1e-3;

std::int64_t sample_seed(std::int64_t run_seed, const Task& task) {
  const std::array<std::int64_t, 3> parts{run_seed, task.prompt.id, task.key.index};
  return static_cast<std::int64_t>(XXH3_64bits_withSeed(parts.data(), sizeof parts, task.turn) >> 1);
}

template <class List>
List joined(List first, const List& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

json sampling_fields(const Task& task, const Options& options) {
  // vLLM fills a sampling field that is left out from the model's generation_config.json.
  json fields{{"max_tokens", task.max_tokens},
              {"temperature", task.temperature},
              {"top_p", options.top_p},
              {"top_k", options.top_k},
              {"min_p", options.min_p},
              {"repetition_penalty", 1.0},
              {"presence_penalty", 0.0},
              {"frequency_penalty", 0.0},
              {"n", 1},
              {"seed", sample_seed(options.seed, task)},
              {"stop", joined(options.stop, task.stop)},
              {"stop_token_ids", joined(options.stop_token_ids, task.stop_token_ids)},
              {"logprobs", 0}};
  if (!options.truncates()) return fields;
  // The sampler itself keeps to the limit, so no set is ever cut after the draw.
  if (options.top_k == 0) fields["top_k"] = kMaxCandidates;
  // A vLLM that returns candidates refuses temperature 0. This is as greedy.
  if (task.temperature == 0) fields.update({{"temperature", 1.0}, {"top_k", 1}});
  return fields;
}

template <class Number>
std::vector<Number> numbers(const json& array, std::string_view name, double least, double most) {
  if (!array.is_array()) throw Corrupt("the reply has no {}", name);
  std::vector<Number> values;
  values.reserve(array.size());
  for (const json& value : array) {
    const bool fits = std::is_integral_v<Number> ? value.is_number_integer() : value.is_number();
    if (!fits || value < least || value > most)
      throw Corrupt("the reply's {} hold {}, outside {} to {}", name, net::dump_json(value), least, most);
    values.push_back(value.get<Number>());
  }
  return values;
}

// vLLM's sets can be larger than top_k, since it keeps ties.
std::vector<Tokens> read_candidates(const json& mask, const Tokens& tokens) {
  if (!mask.is_array() || mask.size() != tokens.size())
    throw Corrupt("the reply has no sampling_mask for each of its {} tokens", tokens.size());
  std::vector<Tokens> sets;
  sets.reserve(tokens.size());
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    Tokens& set = sets.emplace_back(numbers<Token>(mask[i], "candidates", 0, std::numeric_limits<Token>::max()));
    std::ranges::sort(set);
    if (!std::ranges::binary_search(set, tokens[i]) || std::ranges::adjacent_find(set) != set.end())
      throw Corrupt("the reply's sampling_mask lacks token {} of the answer, or repeats a candidate for it", i);
  }
  return sets;
}

// The last token was never read.
Routes read_routes(const json& text, const Task& task, std::int64_t generated) {
  if (task.route_width == 0 || text.is_null()) return {};
  const std::int64_t tokens = std::ssize(task.prompt.tokens) + generated - 1 - task.routes_from;
  Routes routes{task.route_width, std::vector<std::int16_t>(tokens * task.route_width)};
  const auto bytes = text.is_string() ? net::from_base64(text.get_ref<const std::string&>()) : std::nullopt;
  if (!bytes || bytes->size() != std::span(routes.experts).size_bytes())
    throw Corrupt("the reply's routes are not base64 of {} experts for each of {} tokens", task.route_width, tokens);
  std::memcpy(routes.experts.data(), bytes->data(), bytes->size());
  if (const int least = std::ranges::min(routes.experts); least < -1)
    throw Corrupt("the reply's routes name expert {}", least);
  return routes;
}

// Each route has a form of its own.
json logprobs_of(json& logprobs, const Task& task) {
  if (!task.needs_candidates) return std::move(logprobs["token_logprobs"]);
  json values = json::array();
  for (json& entry : logprobs["content"]) values.push_back(std::move(entry["logprob"]));
  return values;
}

void read_choice(json& body, const Task& task, Version requested, Version newest, Sample& sample) {
  json& choice = body.at("choices").at(0);
  sample.tokens = numbers<Token>(choice["token_ids"], "token_ids", 0, std::numeric_limits<Token>::max());
  const json& reason = choice["finish_reason"];
  sample.truncated = reason == "length" || reason == "repetition";
  if (!sample.truncated && reason != "stop")
    throw Corrupt("the completion ended with finish_reason {}", net::dump_json(reason));
  const std::size_t count = sample.tokens.size();
  if (count == 0 || std::cmp_greater(count, task.max_tokens))
    throw Corrupt("the reply has {} tokens, not 1 to {}", count, task.max_tokens);
  const json& echo = (task.needs_candidates ? body : choice)["prompt_token_ids"];
  if (!echo.is_null() && echo != json(task.prompt.tokens))
    throw Corrupt("the reply's prompt_token_ids are not the prompt");

  sample.logprobs = numbers<float>(logprobs_of(choice["logprobs"], task), "logprobs",
                                   std::numeric_limits<float>::lowest(), kLargestLogprob);
  const json& versions = choice["token_versions"];
  sample.versions = versions.is_null() ? std::vector(count, requested)
                                       : numbers<Version>(versions, "token_versions", requested, newest);
  if (sample.logprobs.size() != count || sample.versions.size() != count) {
    throw Corrupt("the reply has {} tokens, {} logprobs and {} versions", count, sample.logprobs.size(),
                  sample.versions.size());
  }
  if (task.needs_candidates) sample.candidates = read_candidates(choice["sampling_mask"], sample.tokens);
  sample.routes = read_routes(choice["routes"], task, std::ssize(sample.tokens));
}

Outcome::Kind kind_of_failure(const net::Reply& reply) {
  constexpr std::array kRefusals{400, 401, 403, 413, 422};
  if (std::ranges::count(kRefusals, reply.response.status) > 0) return Outcome::Kind::kRefused;
  if (net::is_busy(reply.response)) return Outcome::Kind::kBusy;
  return reply.timed_out ? Outcome::Kind::kTimedOut : Outcome::Kind::kFailed;
}

}  // namespace

net::Request completion_request(const Task& task, const Target& target, const Options& options) {
  json sampling = sampling_fields(task, options);
  json body{{"model", target.model}, {"min_version", target.version}, {"return_token_ids", true}};
  // vLLM ignores it.
  if (task.route_width > 0) body["routes_from"] = task.routes_from;
  if (task.needs_candidates) {
    // vLLM returns them on this route alone.
    body["token_ids"] = task.prompt.tokens;
    body["sampling_params"] = std::move(sampling);
    return net::json_request("/inference/v1/generate", net::dump_json(body));
  }
  body["prompt"] = task.prompt.tokens;
  body.update(sampling);
  return net::json_request("/v1/completions", net::dump_json(body));
}

Outcome read_completion(const net::Reply& reply, const Task& task, Version requested, Version newest) {
  if (!reply.ok()) return {.kind = kind_of_failure(reply), .cause = net::describe_failure(reply)};
  Outcome outcome{.kind = Outcome::Kind::kFailed};
  try {
    json body = net::parse_json_object(reply.response.body);
    read_choice(body, task, requested, newest, outcome.sample);
    outcome.kind = Outcome::Kind::kComplete;
    // It would cut every long answer, and the rewards would take those for the model's failures.
    if (body["choices"][0]["finish_reason"] == "length" && std::ssize(outcome.sample.tokens) < task.max_tokens) {
      outcome.kind = Outcome::Kind::kRefused;
      outcome.cause = fmt::format(
          "it cut the answer at {} of {} tokens: raise its --max-model-len, or start it with --generation-config vllm",
          outcome.sample.tokens.size(), task.max_tokens);
    }
  } catch (const Corrupt& error) {
    outcome.cause = error.what();
  } catch (const std::exception& error) {
    outcome.cause = fmt::format("the reply is not a completion: {}", error.what());
  }
  return outcome;
}

}  // namespace noria::rollout
