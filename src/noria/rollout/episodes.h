#pragma once

#include <set>
#include <utility>
#include <vector>

#include "noria/rollout/attempts.h"

namespace noria::rollout {

// The news for the one who plays the episodes, and which of them wait for that player's move.
class Episodes {
 public:
  void begin(SampleKey key, const Prompt& prompt) { hand_over(Turn::Kind::kBegin, key, prompt, {}); }
  void sampled(SampleKey key, const Prompt& prompt, Tokens tokens) {
    hand_over(Turn::Kind::kSampled, key, prompt, std::move(tokens));
  }
  void abandon(SampleKey key, const Prompt& prompt) {
    turns_.push_back({Turn::Kind::kAbandoned, key.group, key.index, prompt.id});
    with_player_.erase(key);
  }
  // For the player's move. False if the episode has been abandoned meanwhile.
  bool take_back(SampleKey key) { return with_player_.erase(key) > 0; }

  bool has_turns() const { return !turns_.empty(); }
  std::vector<Turn> take_turns() { return std::exchange(turns_, {}); }

 private:
  void hand_over(Turn::Kind kind, SampleKey key, const Prompt& prompt, Tokens tokens) {
    turns_.push_back({kind, key.group, key.index, prompt.id, std::move(tokens)});
    with_player_.insert(key);
  }

  std::vector<Turn> turns_;
  std::set<SampleKey> with_player_;
};

}  // namespace noria::rollout
