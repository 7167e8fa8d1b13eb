#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "noria/base/types.h"
#include "noria/rollout/batch.h"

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
  std::vector<int> indices{};  // Each completion's place among the group's num_generations.
  // For a teacher: the sampler's logprobs, and all else that it has read.
  std::vector<std::vector<float>> logprobs{};
  Tokens prompt{};
  std::vector<std::vector<Insertion>> insertions{};
};

// A request for one answer of the model's. Its stops are added to the run's.
struct Ask {
  Tokens context{};
  int max_tokens = 1;
  std::vector<std::string> stop{};
  Tokens stop_token_ids{};
};

struct Answer {
  Tokens tokens{};
  std::vector<float> logprobs{};
  bool truncated = false;  // Ended by its max_tokens.
};

// News of an episode for the one who plays it.
struct Turn {
  enum class Kind {
    kBegin,      // It waits for its opening.
    kSampled,    // The model has given its `answer` to this `call`.
    kAbandoned,  // Its request has failed, or its group has gone stale. It may already have been ended.
  };
  Kind kind{};
  GroupId group = 0;
  int index = 0;
  std::int64_t prompt_id = 0;
  int call = 0;
  Answer answer{};
};

// One value for each completion. NaN means unscored.
struct Scores {
  std::vector<double> rewards{};
  std::map<std::string, std::vector<double>> by_function{};  // Only for the metrics.
  std::map<std::string, double> metrics{};                   // Of the whole group. A batch reports their means.
  // If given, one for each token. The rewards are then only reported.
  std::vector<std::vector<float>> token_advantages{};
};

}  // namespace noria::rollout
