#pragma once

#include <cstdint>
#include <string>

#include "noria/net/client.h"
#include "noria/rollout/attempts.h"
#include "noria/rollout/batch.h"

// One sample as a request to a replica, and its reply.
namespace noria::rollout {

struct Task {
  SampleKey key{};
  Prompt prompt{};
  double temperature = 1;
  int max_tokens = 1;
  std::size_t turn = 0;  // Gives each turn of an episode a seed of its own.
  bool needs_candidates = false;
  // Above 0, it asks for the routes of the tokens from this place in the prompt on.
  std::int64_t route_width = 0, routes_from = 0;
  // Besides those of the options.
  std::vector<std::string> stop{};
  Tokens stop_token_ids{};
};

// A served version and the name to ask for it by.
struct Target {
  std::string model{};
  Version version = 0;
};

struct Outcome {
  enum class Kind {
    kComplete,
    kFailed,    // Another attempt may succeed.
    kTimedOut,  // Likewise. It has been cancelled.
    kBusy,      // The server has no room for it yet.
    kRefused,   // The server finds the request itself wrong.
  };
  Kind kind = Kind::kComplete;
  Sample sample{};  // Unless complete, it only says how many tokens were wasted.
  std::string cause{};

  // Otherwise the sample is not at fault, and keeps its retries.
  bool is_own_failure() const { return kind != Kind::kComplete && kind != Kind::kBusy; }
};

net::Request completion_request(const Task& task, const Target& target, const Options& options);

// Complete only if the reply is whole and consistent, and every token's version is from `requested` to `newest`.
Outcome read_completion(const net::Reply& reply, const Task& task, Version requested, Version newest);

}  // namespace noria::rollout
