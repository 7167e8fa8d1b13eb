#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "noria/base/time.h"
#include "noria/rollout/batch.h"
#include "noria/rollout/types.h"

namespace noria::rollout {

// A group from its admission until it is trained or dropped.
struct LiveGroup {
  enum class Stage { kGenerating, kUnscored, kScoring, kReady };

  GroupId id = 0;
  Prompt prompt{};
  Stage stage = Stage::kGenerating;  // Changed only by LiveGroups.
  Version version = 0;               // No token is older.
  int unfinished = 0;
  std::vector<Sample> samples{};  // While generating, one for each index, with the turns that are complete.
  std::vector<int> indices{};     // Afterwards, the indices of those that are left.

  double reward_std = 0;
  std::map<std::string, std::vector<double>> rewards_by_function{};
  std::map<std::string, double> metrics{};

  Seconds slowest_request{};  // An episode counts as one request, from its first turn to its end.
  std::map<int, Seconds> first_turn_at{};
  Seconds admitted_at{};
  Seconds generated_at{};
  Seconds taken_for_scoring_at{};
  Seconds ready_at{};

  bool ready() const { return stage == Stage::kReady; }
  std::int64_t tokens() const {
    std::int64_t count = 0;
    for (const Sample& sample : samples) count += std::ssize(sample.tokens);
    return count;
  }
};

}  // namespace noria::rollout
