#pragma once

#include <map>
#include <string>
#include <vector>

#include "noria/metrics/history.h"

namespace noria::metrics {

struct Run {
  std::string name{};
  History history{};
  Setup setup{};
  double trainer_devices = 1;
  // The settings that change what is learned, as text. Only those that both runs have are compared.
  std::map<std::string, std::string> recipe{};
};

// For an hour of one device.
struct Prices {
  double trainer = NAN;
  double replica = NAN;
};

struct Comparison {
  // For each run, those that are known of: steps, wall_s, samples, tokens, replicas, device_hours, cost, reward,
  // reward_margin (half of a 95% interval), eval_reward, staleness, and target_s, target_device_hours and target_cost.
  std::vector<Record> runs{};
  double target_reward = NAN;
  bool like_for_like = true;
  std::vector<std::string> findings{};     // Each later run against the first.
  std::vector<std::string> differences{};  // Why the runs are not like for like.
};

// Without a target reward it takes the lowest final one, which every run reached.
Comparison compare(const std::vector<Run>& runs, const Prices& prices, double target_reward);

}  // namespace noria::metrics
