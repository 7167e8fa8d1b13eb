#include "noria/rollout/evaluation.h"

#include <cmath>

#include "noria/base/error.h"

namespace noria::rollout {
namespace {

// No training sample has it, so the seeds differ from training's.
constexpr int kSampleIndex = -1;

}  // namespace

Evaluation::Evaluation(const Options& options, std::vector<Ask> asks, Version version, double temperature,
                       std::size_t turn)
    : asks_(std::move(asks)),
      version_(version),
      temperature_(temperature),
      turn_(turn),
      attempts_(options),
      watchdog_(options),
      answers_(asks_.size()) {
  if (version < 0) throw BadInput("the version must be at least 0, not {}", version);
  if (!std::isfinite(temperature) || temperature < 0)
    throw BadInput("temperature must be at least 0, not {}", temperature);
  for (GroupId i = 0; i < std::ssize(asks_); ++i) {
    if (asks_[i].max_tokens < 1) throw BadInput("max_tokens must be at least 1, not {}", asks_[i].max_tokens);
    if (asks_[i].context.empty()) throw BadInput("held-out prompt {} has no tokens", i);
    attempts_.add({i, kSampleIndex});
  }
}

std::optional<Target> Evaluation::target(const ServedVersions& served, Seconds now) {
  if (served.passed(version_))
    throw NotFound("cannot evaluate version {}, which is not served: {}", version_, served.describe());
  auto offered = served.exactly(version_, now);
  watchdog_.await_version(version_, offered, served, now);
  was_served_ = was_served_ || offered;
  return offered;
}

std::optional<Task> Evaluation::next_task(int limit, Seconds now) {
  const auto key = attempts_.open_next(limit, now);
  if (!key) return std::nullopt;
  const Ask& ask = asks_[key->group];
  return Task{.key = *key,
              .prompt = {key->group, ask.context},
              .temperature = temperature_,
              .max_tokens = ask.max_tokens,
              .turn = turn_,
              .stop = ask.stop,
              .stop_token_ids = ask.stop_token_ids};
}

void Evaluation::finish(SampleKey key, Outcome outcome, Seconds now) {
  if (outcome.kind == Outcome::Kind::kRefused)
    throw BadInput("the server refused held-out prompt {}: {}", key.group, outcome.cause);
  if (outcome.kind == Outcome::Kind::kComplete) {
    Sample& sample = outcome.sample;
    answers_[key.group] = {std::move(sample.tokens), std::move(sample.logprobs), sample.truncated};
    attempts_.remove(key);
  } else if (!attempts_.retry(key, outcome.is_own_failure(), now)) {
    throw Error("every attempt at held-out prompt {} failed: {}", key.group, outcome.cause);
  }
}

}  // namespace noria::rollout
