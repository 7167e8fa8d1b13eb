#pragma once

#include <boost/describe/class.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "noria/base/time.h"
#include "noria/base/types.h"
#include "noria/rollout/ledger.h"
#include "noria/rollout/types.h"

namespace noria::rollout {

struct Options {
  static constexpr int kSelfTuning = -1;

  std::string url{};      // A router or a single replica.
  std::string api_key{};  // Its bearer token, if it has one.

  int num_generations = 8;
  int max_completion_length = 2048;
  double temperature = 1.0;
  double top_p = 1.0;
  int top_k = 0;  // 0 is none, or kMaxCandidates if top_p or min_p is set.
  double min_p = 0.0;
  Tokens stop_token_ids{};          // Besides the model's own.
  std::vector<std::string> stop{};  // A completion ends with the token that completes one of these.
  std::int64_t seed = 0;
  // Each sample is an episode of several turns, which the caller plays through take_turns(). Prompts may be empty.
  bool episodes = false;
  // Learner::route_width(). Above 0, samples carry their routes if the replica gives them.
  std::int64_t route_width = 0;

  int groups_per_step = 1;
  std::int64_t max_steps = 1;   // Of the whole run, start_step included.
  std::int64_t start_step = 0;  // Steps already done.
  Version start_version = 0;
  Ledger start_ledger{};  // At start_step. The run goes on from its settled() form.
  // The trainer moves to the next version whenever its count of finished steps is a multiple of this.
  int weight_sync_steps = 1;
  // A sample is trained only if the trainer's version minus its oldest token's is at most this. 0 is on-policy.
  int max_staleness = 4;

  int max_inflight_tasks = kSelfTuning;  // Open requests.
  int queue_maxsize = 1024;              // Samples. A group holds its place from admission until the trainer takes it.

  int max_retries = 3;           // For each sample.
  Seconds retry_delay{0.5};      // Doubles with each retry.
  Seconds request_timeout{600};  // For each attempt.
  Seconds server_timeout{240};   // How long every request may fail, or a needed version stay unserved.
  Seconds stall_timeout{1800};   // How long the trainer may wait for prompts or rewards that do not come.
  Seconds version_grace{2};      // How long a new version waits for the replicas that lack it.

  // What advantages are divided by. "mean": the height of their group's mean above its lowest reward. "group": its
  // standard deviation. "none": 1.
  std::string scale_rewards = "mean";
  bool unbiased_reward_std = false;  // Whether that deviation is the sample's plus 1e-4, as in TRL's GRPOTrainer.
  // Whether a sample that the length limit ended stays out of the loss. Its reward still counts in its group's mean.
  bool mask_truncated_completions = false;

  bool truncates() const { return top_p < 1 || top_k > 0 || min_p > 0; }
  // Throws BadInput naming the setting.
  void validate() const;
};
// A described member gets the value of the config key that has its name.
BOOST_DESCRIBE_STRUCT(Options, (),
                      (url, api_key, num_generations, max_completion_length, temperature, top_p, top_k, min_p,
                       stop_token_ids, stop, seed, episodes, route_width, groups_per_step, max_steps, start_step,
                       start_version, start_ledger, weight_sync_steps, max_staleness, max_inflight_tasks, queue_maxsize,
                       max_retries, retry_delay, request_timeout, server_timeout, stall_timeout, version_grace,
                       scale_rewards, unbiased_reward_std, mask_truncated_completions))

}  // namespace noria::rollout
