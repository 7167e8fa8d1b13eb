#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "noria/base/types.h"

namespace noria::rollout {

using GroupId = std::int64_t;

// The id seeds the sampling, so a prompt needs a new one in each epoch.
struct Prompt {
  std::int64_t id = 0;
  Tokens tokens{};
};

// A group that waits for its rewards. Failed samples are left out, and at least one remains. A prompt whose group
// went stale is generated again, so a prompt id may come twice, with different group ids.
struct UnscoredGroup {
  GroupId id = 0;
  std::int64_t prompt_id = 0;
  std::vector<Tokens> completions{};
};

// One value for each completion. NaN means unscored.
struct Scores {
  std::vector<double> rewards{};
  std::map<std::string, std::vector<double>> by_function{};  // Only for the metrics.
};

// Where every token received for training went: generated is the sum of the others.
struct Ledger {
  std::int64_t generated = 0;
  std::int64_t trained = 0;
  std::int64_t stale = 0;
  std::int64_t no_signal = 0;  // Unscored, or with zero advantage.
  std::int64_t failed = 0;     // Aborted or malformed.
  std::int64_t pending = 0;
};

}  // namespace noria::rollout
