#pragma once

#include <optional>
#include <vector>

#include "noria/rollout/attempts.h"
#include "noria/rollout/completion.h"
#include "noria/rollout/watchdog.h"

namespace noria::rollout {

// One completion for each of a list of prompts, all from one version. It has no sockets and no clock.
class Evaluation {
 public:
  // Throws BadInput for an empty prompt or a bad setting.
  Evaluation(const Options& options, std::vector<Tokens> prompts, Version version, double temperature, int max_tokens,
             std::size_t turn = 0);

  Version version() const { return version_; }
  bool done() const { return attempts_.empty(); }
  std::vector<Tokens> take_completions() { return std::move(completions_); }

  // These throw when the version is out of reach, or a prompt is refused or out of retries.
  std::optional<Target> target(const ServedVersions& served, Seconds now);
  void finish(SampleKey key, Outcome outcome, Seconds now);

  std::optional<Task> next_task(int limit, Seconds now);

 private:
  std::vector<Tokens> prompts_;
  Version version_;
  double temperature_;
  int max_tokens_;
  std::size_t turn_;
  Attempts attempts_;
  Watchdog watchdog_;
  std::vector<Tokens> completions_;
};

}  // namespace noria::rollout
