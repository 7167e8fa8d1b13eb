#include "noria/rollout/scoring.h"

#include <algorithm>
#include <cmath>

#include "noria/base/error.h"
#include "noria/rollout/advantages.h"

namespace noria::rollout {
namespace {

void check_rewards(std::string_view source, const std::vector<double>& rewards, const LiveGroup& group) {
  if (rewards.size() != group.samples.size()) {
    throw BadInput("{} gave {} rewards for the {} completions of prompt {}", source, rewards.size(),
                   group.samples.size(), group.prompt.id);
  }
  if (std::ranges::any_of(rewards, [](double reward) { return std::isinf(reward); })) {
    throw BadInput("{} gave an infinite reward for prompt {}", source, group.prompt.id);
  }
}

void set_token_advantages(LiveGroup& group, std::vector<std::vector<float>> advantages) {
  const auto fits = [](const Sample& sample, const std::vector<float>& values) {
    return values.size() == sample.tokens.size() &&
           std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
  };
  if (!std::ranges::equal(group.samples, advantages, fits))
    throw BadInput("each token of prompt {} needs one finite advantage", group.prompt.id);
  for (std::size_t i = 0; i < advantages.size(); ++i) {
    group.samples[i].advantage = std::isnan(group.samples[i].reward) ? 0 : 1;
    group.samples[i].token_advantages = std::move(advantages[i]);
  }
}

}  // namespace

void Scoring::enqueue(LiveGroup& group, Seconds now) {
  for (int index = 0; index < options_.num_generations; ++index) {
    if (!group.samples[index].tokens.empty()) group.indices.push_back(index);
  }
  std::erase_if(group.samples, [](const Sample& sample) { return sample.tokens.empty(); });
  group.version = std::ranges::min(group.samples.front().versions);
  for (const Sample& sample : group.samples) group.version = std::min(group.version, std::ranges::min(sample.versions));
  group.generated_at = now;
  groups_.move_to(LiveGroup::Stage::kUnscored, group);
}

std::optional<UnscoredGroup> Scoring::take(Seconds now) {
  const std::set<GroupId>& waiting = groups_.in(LiveGroup::Stage::kUnscored);
  if (waiting.empty()) return std::nullopt;
  LiveGroup& group = groups_.at(*waiting.begin());
  groups_.move_to(LiveGroup::Stage::kScoring, group);
  group.taken_for_scoring_at = now;
  UnscoredGroup unscored{
      .id = group.id, .prompt_id = group.prompt.id, .indices = group.indices, .prompt = group.prompt.tokens};
  for (const Sample& sample : group.samples) {
    unscored.completions.push_back(sample.tokens);
    unscored.logprobs.push_back(sample.logprobs);
    unscored.insertions.push_back(sample.insertions);
  }
  return unscored;
}

LiveGroup* Scoring::taken(GroupId id) {
  if (groups_.was_removed(id)) return nullptr;
  if (!groups_.in(LiveGroup::Stage::kScoring).contains(id)) throw BadInput("group {} is not out for scoring", id);
  return &groups_.at(id);
}

void Scoring::score(LiveGroup& group, Scores scores, Seconds now) {
  for (const auto& [function, rewards] : scores.by_function)
    check_rewards("the reward function " + function, rewards, group);
  check_rewards("scoring", scores.rewards, group);

  for (std::size_t i = 0; i < group.samples.size(); ++i) group.samples[i].reward = scores.rewards[i];
  group.reward_std = assign_advantages(group.samples, options_);
  if (!scores.token_advantages.empty()) set_token_advantages(group, std::move(scores.token_advantages));
  for (Sample& sample : group.samples) {
    if (masked(sample)) sample.advantage = 0;
  }
  group.rewards_by_function = std::move(scores.by_function);
  group.metrics = std::move(scores.metrics);
  group.ready_at = now;
  groups_.move_to(LiveGroup::Stage::kReady, group);
}

Group Scoring::for_training(LiveGroup group) const {
  std::erase_if(group.samples, [](const Sample& sample) { return std::isnan(sample.reward); });
  for (Sample& sample : group.samples) {
    if (masked(sample)) sample = {.reward = sample.reward, .truncated = true};
  }
  return {group.prompt.id, std::move(group.prompt.tokens), std::move(group.samples)};
}

}  // namespace noria::rollout
