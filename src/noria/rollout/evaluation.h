#pragma once

#include <optional>
#include <vector>

#include "noria/rollout/attempts.h"
#include "noria/rollout/completion.h"
#include "noria/rollout/watchdog.h"

namespace noria::rollout {

// One answer to each of a list of asks, all from one version. It has no sockets and no clock.
class Evaluation {
 public:
  // Throws BadInput for an empty prompt or a bad setting.
  Evaluation(const Options& options, std::vector<Ask> asks, Version version, double temperature, std::size_t turn = 0);

  Version version() const { return version_; }
  bool done() const { return was_served_ && attempts_.empty(); }
  std::vector<Answer> take_answers() { return std::move(answers_); }

  // These throw when the version is out of reach, or a prompt is refused or out of retries.
  std::optional<Target> target(const ServedVersions& served, Seconds now);
  void finish(SampleKey key, Outcome outcome, Seconds now);

  std::optional<Task> next_task(int limit, Seconds now);

 private:
  std::vector<Ask> asks_;
  Version version_;
  double temperature_;
  std::size_t turn_;
  Attempts attempts_;
  Watchdog watchdog_;
  std::vector<Answer> answers_;
  bool was_served_ = false;
};

}  // namespace noria::rollout
