#include "noria/rollout/evaluation.h"

#include <cmath>

#include "noria/base/error.h"

namespace noria::rollout {
namespace {

// No training sample has it, so the seeds differ from training's.
constexpr int kSampleIndex = -1;

}  // namespace

Evaluation::Evaluation(const Options& options, std::vector<Tokens> prompts, Version version, double temperature,
                       int max_tokens, std::size_t turn)
    : prompts_(std::move(prompts)),
      version_(version),
      temperature_(temperature),
      max_tokens_(max_tokens),
      turn_(turn),
      attempts_(options),
      watchdog_(options),
      completions_(prompts_.size()) {
  if (version < 0) throw BadInput("the version must be at least 0, not {}", version);
  if (!std::isfinite(temperature) || temperature < 0)
    throw BadInput("temperature must be at least 0, not {}", temperature);
  if (max_tokens < 1) throw BadInput("max_tokens must be at least 1, not {}", max_tokens);
  for (GroupId i = 0; i < std::ssize(prompts_); ++i) {
    if (prompts_[i].empty()) throw BadInput("held-out prompt {} has no tokens", i);
    attempts_.add({i, kSampleIndex});
  }
}

std::optional<Target> Evaluation::target(const ServedVersions& served, Seconds now) {
  if (served.passed(version_))
    throw NotFound("cannot evaluate version {}, which is not served: {}", version_, served.describe());
  auto offered = served.exactly(version_, now);
  watchdog_.await_version(version_, offered, served, now);
  return offered;
}

std::optional<Task> Evaluation::next_task(int limit, Seconds now) {
  const auto key = attempts_.open_next(limit, now);
  if (!key) return std::nullopt;
  return Task{.key = *key,
              .prompt = {key->group, prompts_[key->group]},
              .temperature = temperature_,
              .max_tokens = max_tokens_,
              .turn = turn_};
}

void Evaluation::finish(SampleKey key, Outcome outcome, Seconds now) {
  if (outcome.kind == Outcome::Kind::kRefused)
    throw BadInput("the server refused held-out prompt {}: {}", key.group, outcome.cause);
  if (outcome.kind == Outcome::Kind::kComplete) {
    completions_[key.group] = std::move(outcome.sample.tokens);
    attempts_.remove(key);
  } else if (!attempts_.retry(key, outcome.is_own_failure(), now)) {
    throw Error("every attempt at held-out prompt {} failed: {}", key.group, outcome.cause);
  }
}

}  // namespace noria::rollout
