#include "noria/rollout/completion.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::rollout {
namespace {

using nlohmann::json;

// Rounding can take a logprob just above 0. More than that means the server returns logits.
constexpr double kLargestLogprob = 1e-3;

std::int64_t sample_seed(std::int64_t run_seed, const Task& task) {
  const std::array<std::int64_t, 3> parts{run_seed, task.prompt.id, task.key.index};
  return static_cast<std::int64_t>(XXH3_64bits_withSeed(parts.data(), sizeof parts, task.turn) >> 1);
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

void read_choice(json& choice, const Task& task, Version requested, Version newest, Sample& sample) {
  sample.tokens = numbers<Token>(choice["token_ids"], "token_ids", 0, std::numeric_limits<Token>::max());
  const json& reason = choice["finish_reason"];
  sample.truncated = reason == "length" || reason == "repetition";
  if (!sample.truncated && reason != "stop")
    throw Corrupt("the completion ended with finish_reason {}", net::dump_json(reason));
  const std::size_t count = sample.tokens.size();
  if (count == 0 || std::cmp_greater(count, task.max_tokens))
    throw Corrupt("the reply has {} tokens, not 1 to {}", count, task.max_tokens);
  if (const json& echo = choice["prompt_token_ids"]; !echo.is_null() && echo != json(task.prompt.tokens)) {
    throw Corrupt("the reply's prompt_token_ids are not the prompt");
  }

  sample.logprobs = numbers<float>(choice["logprobs"]["token_logprobs"], "token_logprobs",
                                   std::numeric_limits<float>::lowest(), kLargestLogprob);
  const json& versions = choice["token_versions"];
  sample.versions = versions.is_null() ? std::vector(count, requested)
                                       : numbers<Version>(versions, "token_versions", requested, newest);
  if (sample.logprobs.size() != count || sample.versions.size() != count) {
    throw Corrupt("the reply has {} tokens, {} logprobs and {} versions", count, sample.logprobs.size(),
                  sample.versions.size());
  }
}

Outcome::Kind kind_of_failure(const net::Reply& reply) {
  constexpr std::array kRefusals{400, 401, 403, 413, 422};
  if (std::ranges::count(kRefusals, reply.response.status) > 0) return Outcome::Kind::kRefused;
  if (net::is_busy(reply.response)) return Outcome::Kind::kBusy;
  return reply.timed_out ? Outcome::Kind::kTimedOut : Outcome::Kind::kFailed;
}

}  // namespace

net::Request completion_request(const Task& task, const Target& target, const Options& options) {
  // vLLM fills a sampling field that is left out from the model's generation_config.json.
  const json body{{"model", target.model},
                  {"min_version", target.version},
                  {"prompt", task.prompt.tokens},
                  {"max_tokens", task.max_tokens},
                  {"temperature", task.temperature},
                  {"top_p", 1.0},
                  {"top_k", 0},
                  {"min_p", 0.0},
                  {"repetition_penalty", 1.0},
                  {"presence_penalty", 0.0},
                  {"frequency_penalty", 0.0},
                  {"n", 1},
                  {"seed", sample_seed(options.seed, task)},
                  {"stop", options.stop},
                  {"stop_token_ids", options.stop_token_ids},
                  {"logprobs", 0},
                  {"return_token_ids", true}};
  return net::json_request("/v1/completions", net::dump_json(body));
}

Outcome read_completion(const net::Reply& reply, const Task& task, Version requested, Version newest) {
  if (!reply.ok()) return {.kind = kind_of_failure(reply), .cause = net::describe_failure(reply)};
  Outcome outcome{.kind = Outcome::Kind::kFailed};
  try {
    json body = net::parse_json_object(reply.response.body);
    read_choice(body.at("choices").at(0), task, requested, newest, outcome.sample);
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
