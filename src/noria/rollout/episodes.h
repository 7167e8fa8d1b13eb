#pragma once

#include <map>
#include <utility>
#include <vector>

#include "noria/base/error.h"
#include "noria/rollout/attempts.h"
#include "noria/rollout/batch.h"

namespace noria::rollout {

// The episodes that are being played, what each has asked of the model, and the news for their player.
class Episodes {
 public:
  struct Call {
    Ask ask;
    // Of its context's first tokens, as they were known when its request was sent.
    Routes known_routes{};
  };

  void begin(SampleKey key, const Prompt& prompt) {
    turns_.push_back({Turn::Kind::kBegin, key.group, key.index, prompt.id});
    asks_[episode_of(key)];
  }
  bool is_open(SampleKey key) const { return asks_.contains(episode_of(key)); }

  // These are for an open episode.
  void ask(SampleKey key, Ask ask) {
    if (!asks_.at(episode_of(key)).try_emplace(key.call, Call{std::move(ask)}).second)
      throw BadInput("call {} of an episode is already waiting for its answer", key.call);
  }
  Call& call(SampleKey key) { return asks_.at(episode_of(key)).at(key.call); }
  void answer(SampleKey key, const Prompt& prompt, Answer answer) {
    turns_.push_back({Turn::Kind::kSampled, key.group, key.index, prompt.id, key.call, std::move(answer)});
    asks_.at(episode_of(key)).erase(key.call);
  }

  // Returns the calls that still wait for an answer.
  std::vector<SampleKey> end(SampleKey key) {
    std::vector<SampleKey> waiting;
    if (const auto episode = asks_.extract(episode_of(key))) {
      for (const auto& [number, waits] : episode.mapped()) waiting.push_back({key.group, key.index, number});
    }
    return waiting;
  }
  // Likewise, and tells the player.
  std::vector<SampleKey> abandon(SampleKey key, const Prompt& prompt) {
    turns_.push_back({Turn::Kind::kAbandoned, key.group, key.index, prompt.id});
    return end(key);
  }

  bool has_turns() const { return !turns_.empty(); }
  std::vector<Turn> take_turns() { return std::exchange(turns_, {}); }

 private:
  static SampleKey episode_of(SampleKey key) { return {key.group, key.index}; }

  std::vector<Turn> turns_;
  std::map<SampleKey, std::map<int, Call>> asks_;
};

}  // namespace noria::rollout
