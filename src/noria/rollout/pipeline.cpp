#include "noria/rollout/pipeline.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "noria/base/error.h"
#include "noria/rollout/advantages.h"
#include "noria/rollout/batch_metrics.h"
#include "noria/rollout/episode.h"

namespace noria::rollout {
namespace {

using Stage = LiveGroup::Stage;

constexpr double kStaleShare = 0.01;

void check_rewards(std::string_view source, const std::vector<double>& rewards, const LiveGroup& group) {
  if (rewards.size() != group.samples.size()) {
    throw BadInput("{} gave {} rewards for the {} completions of prompt {}", source, rewards.size(),
                   group.samples.size(), group.prompt.id);
  }
  if (std::ranges::any_of(rewards, [](double reward) { return std::isinf(reward); })) {
    throw BadInput("{} gave an infinite reward for prompt {}", source, group.prompt.id);
  }
}

// Gives out the places in the groups' order, and returns those that get none.
std::vector<LiveGroup*> without_a_place(std::span<LiveGroup* const> groups, const Schedule& schedule) {
  std::vector<LiveGroup*> losers;
  std::int64_t placed = 0;
  for (LiveGroup* group : groups) {
    if (placed < schedule.places_for(group->version)) {
      ++placed;
    } else {
      losers.push_back(group);
    }
  }
  return losers;
}

}  // namespace

Pipeline::Pipeline(const Options& options)
    : options_(options),
      schedule_(options),
      lookahead_(options.groups_per_step),
      attempts_(options),
      limit_(options),
      lag_(options.start_version) {
  size_prefetch();
}

// Enough to fill every slot at once, and to refill a batch's worth of places.
void Pipeline::size_prefetch() {
  prefetch_ =
      std::max(prefetch_, std::size_t{0} + options_.groups_per_step + limit_.value() / options_.num_generations);
}

std::size_t Pipeline::prompts_wanted() const { return prefetch_ - prompts_.size(); }

void Pipeline::add_prompt(Prompt prompt) {
  if (prompt.tokens.empty() && !options_.episodes) throw BadInput("prompt {} has no tokens", prompt.id);
  if (prompts_wanted() == 0) throw Error("the queue of prompts is full at {}", prompts_.size());
  prompts_.push_back(std::move(prompt));
}

std::optional<Task> Pipeline::next_task(Version served, Seconds now) {
  if (!interval_.start) interval_.start = now;
  lag_.observe(version(), served, now);
  size_prefetch();
  const int limit = limit_.value();
  auto key = attempts_.open_next(limit, now);
  while (!key && attempts_.has_room(limit) && admit(served, now)) key = attempts_.open_next(limit, now);
  request_seconds_.set(attempts_.open_count(), now);
  if (!key) {
    note_why_idle(served, now);
    return std::nullopt;
  }
  open_requests_[*key] = {now, request_seconds_.total(now)};
  LiveGroup& group = groups_.at(key->group);
  if (options_.episodes) group.first_turn_at.try_emplace(key->index, now);
  const Sample& sample = group.samples[key->index];
  return Task{.key = *key,
              .prompt = {group.prompt.id, context_of(group.prompt.tokens, sample)},
              .temperature = options_.temperature,
              .max_tokens = options_.max_completion_length,
              .turn = sample.insertions.size()};
}

std::int64_t Pipeline::places(Version served) const {
  return std::min<std::int64_t>(schedule_.places_for(served), options_.queue_maxsize / options_.num_generations);
}

bool Pipeline::admit(Version served, Seconds now) {
  auto& source = dropped_prompts_.empty() ? prompts_ : dropped_prompts_;
  const std::int64_t live = std::ssize(groups_);
  if (source.empty() || live >= places(served) || !lookahead_.admits(live, served < version(), now)) return false;

  const GroupId id = next_id_++;
  groups_[id] = {.id = id,
                 .prompt = std::move(source.front()),
                 .version = served,
                 .unfinished = options_.num_generations,
                 .samples = std::vector<Sample>(options_.num_generations),
                 .admitted_at = now};
  source.pop_front();
  for (int index = 0; index < options_.num_generations; ++index) {
    options_.episodes ? hand_to_player(Turn::Kind::kBegin, {id, index}) : attempts_.add({id, index});
  }
  return true;
}

void Pipeline::note_why_idle(Version served, Seconds now) {
  const std::int64_t live = std::ssize(groups_);
  const bool has_room = attempts_.has_room(limit_.value());
  const bool has_place = live < places(served);
  const bool held_by_limit = attempts_.any_due(now) || (!has_room && has_place && lookahead_.has_room(live));
  if (held_by_limit) limit_.held_back();
  held_by_limit_.set(held_by_limit, now);
  held_by_staleness_.set(!held_by_limit && !has_place, now);
  backpressure_.set(has_room && count(Stage::kReady) >= options_.groups_per_step, now);
  saturated_.set(limit_.saturated(attempts_.open_count()), now);
}

void Pipeline::observe(std::span<const ReplicaLoad> replicas, Seconds now) {
  limit_.observe(FleetLoad::of(replicas), attempts_.open_count());
  if (!replicas.empty()) replica_metrics_.observe(replicas, now);
}

TimedRequest Pipeline::close_request(SampleKey key, std::int64_t tokens, Seconds now) {
  const OpenRequest request = open_requests_.extract(key).mapped();
  const Seconds duration = now - request.since;
  return {tokens, duration, (request_seconds_.total(now) - request.request_seconds_before) / duration.count()};
}

void Pipeline::finish(SampleKey key, Outcome outcome, Seconds now) {
  if (!attempts_.is_open(key)) return;
  LiveGroup& group = groups_.at(key.group);
  if (outcome.kind == Outcome::Kind::kRefused)
    throw BadInput("the server refused prompt {}: {}", group.prompt.id, outcome.cause);
  last_progress_ = now;
  const std::int64_t tokens = std::ssize(outcome.sample.tokens);
  ledger_.generated += tokens;
  interval_.generated_tokens += tokens;
  const TimedRequest request = close_request(key, tokens, now);

  if (outcome.kind == Outcome::Kind::kComplete) {
    limit_.answered(request, now);
    group.slowest_request = std::max(group.slowest_request, request.duration);
    attempts_.remove(key);
    append_turn(group.samples[key.index], outcome.sample);
    if (options_.episodes) return hand_to_player(Turn::Kind::kSampled, key, std::move(outcome.sample.tokens));
  } else {
    ledger_.failed += tokens;
    if (attempts_.retry(key, now)) {
      ++interval_.retries;
      return spdlog::debug("retrying sample {} of prompt {}: {}", key.index, group.prompt.id, outcome.cause);
    }
    leave_out(key, outcome.cause);
    if (options_.episodes) hand_to_player(Turn::Kind::kAbandoned, key);
  }
  finish_sample(group, now);
}

void Pipeline::hand_to_player(Turn::Kind kind, SampleKey key, Tokens sampled) {
  turns_.push_back({kind, key.group, key.index, groups_.at(key.group).prompt.id, std::move(sampled)});
  if (kind == Turn::Kind::kAbandoned) {
    with_player_.erase(key);
  } else {
    with_player_.insert(key);
  }
}

void Pipeline::continue_episode(SampleKey key, Tokens inserted) {
  if (with_player_.erase(key) == 0) return;
  Sample& sample = groups_.at(key.group).samples[key.index];
  sample.insertions.push_back({sample.tokens.size(), std::move(inserted)});
  attempts_.add(key);
}

void Pipeline::end_episode(SampleKey key, const std::optional<std::string>& failure, Seconds now) {
  if (with_player_.erase(key) == 0) return;
  last_progress_ = now;
  if (failure) leave_out(key, *failure);
  LiveGroup& group = groups_.at(key.group);
  const Seconds began = group.first_turn_at.try_emplace(key.index, now).first->second;
  group.slowest_request = std::max(group.slowest_request, now - began);
  finish_sample(group, now);
}

void Pipeline::leave_out(SampleKey key, const std::string& cause) {
  LiveGroup& group = groups_.at(key.group);
  // An episode's earlier turns go with it.
  ledger_.failed += std::ssize(std::exchange(group.samples[key.index], {}).tokens);
  // One line a step is enough to show the cause.
  spdlog::log(interval_.failed_samples++ == 0 ? spdlog::level::warn : spdlog::level::debug,
              "leaving out sample {} of prompt {}: {}", key.index, group.prompt.id, cause);
}

void Pipeline::finish_sample(LiveGroup& group, Seconds now) {
  if (--group.unfinished == 0) finish_generating(group, now);
}

void Pipeline::finish_generating(LiveGroup& group, Seconds now) {
  for (int index = 0; index < options_.num_generations; ++index) {
    if (!group.samples[index].tokens.empty()) group.indices.push_back(index);
  }
  std::erase_if(group.samples, [](const Sample& sample) { return sample.tokens.empty(); });
  if (group.samples.empty()) {
    interval_.failed_prompts.push_back(group.prompt.id);
    groups_.erase(GroupId{group.id});
    return;
  }
  group.version = std::ranges::min(group.samples.front().versions);
  for (const Sample& sample : group.samples) group.version = std::min(group.version, std::ranges::min(sample.versions));
  group.stage = Stage::kUnscored;
  group.generated_at = now;
}

std::optional<UnscoredGroup> Pipeline::take_unscored(Seconds now) {
  for (auto& [id, group] : groups_) {
    if (group.stage != Stage::kUnscored) continue;
    group.stage = Stage::kScoring;
    group.taken_for_scoring_at = now;
    UnscoredGroup unscored{.id = id, .prompt_id = group.prompt.id, .indices = group.indices};
    for (const Sample& sample : group.samples) unscored.completions.push_back(sample.tokens);
    return unscored;
  }
  return std::nullopt;
}

LiveGroup* Pipeline::out_for_scoring(GroupId id) {
  const auto found = groups_.find(id);
  const bool dropped_meanwhile = found == groups_.end() && id >= 0 && id < next_id_;
  if (dropped_meanwhile) return nullptr;
  if (found == groups_.end() || found->second.stage != Stage::kScoring)
    throw BadInput("group {} is not out for scoring", id);
  return &found->second;
}

void Pipeline::fail_scoring(GroupId id, Seconds now) {
  const LiveGroup* group = out_for_scoring(id);
  if (group == nullptr) return;
  ledger_.failed += group->tokens();
  interval_.failed_samples += std::ssize(group->samples);
  ++interval_.failed_scorings;
  interval_.failed_prompts.push_back(group->prompt.id);
  groups_.erase(id);
  last_progress_ = now;
}

void Pipeline::score(GroupId id, Scores scores, Seconds now) {
  LiveGroup* found = out_for_scoring(id);
  if (found == nullptr) return;
  LiveGroup& group = *found;
  for (const auto& [function, rewards] : scores.by_function)
    check_rewards("the reward function " + function, rewards, group);
  check_rewards("scoring", scores.rewards, group);

  for (std::size_t i = 0; i < group.samples.size(); ++i) group.samples[i].reward = scores.rewards[i];
  group.reward_std = assign_advantages(group.samples, options_.scale_rewards);
  for (Sample& sample : group.samples) {
    if (masked(sample)) sample.advantage = 0;
  }
  group.rewards_by_function = std::move(scores.by_function);
  group.metrics = std::move(scores.metrics);
  group.stage = Stage::kReady;
  group.ready_at = last_progress_ = now;
}

std::optional<Batch> Pipeline::take_batch(Seconds now) {
  if (finished()) return std::nullopt;
  const bool enough_ready = count(Stage::kReady) >= options_.groups_per_step;
  if (!interval_.asked_at) {
    interval_.asked_at = last_progress_ = now;
    interval_.starved = !enough_ready;
    // Whatever the schedule expected, this is the version that the batch trains at.
    schedule_.set_version(version());
  }
  if (!enough_ready) return std::nullopt;

  std::vector<GroupId> chosen;
  std::vector<LiveGroup*> left;
  for (LiveGroup* group : oldest_first()) {
    group->ready() && std::ssize(chosen) < options_.groups_per_step ? chosen.push_back(group->id)
                                                                    : left.push_back(group);
  }
  Schedule afterwards = schedule_;
  afterwards.take_batch();
  const std::vector<LiveGroup*> losers = without_a_place(left, afterwards);
  if (worth_waiting_for(losers)) return std::nullopt;

  schedule_.take_batch();
  for (LiveGroup* group : losers) drop(*group);
  std::vector<LiveGroup> groups;
  groups.reserve(chosen.size());
  for (const GroupId id : chosen) groups.push_back(std::move(groups_.extract(id).mapped()));
  return hand_over(std::move(groups), now);
}

void Pipeline::set_version(Version version) {
  if (version < schedule_.version())
    throw BadInput("the version cannot go back from {} to {}", schedule_.version(), version);
  schedule_.set_version(version);
  // None, unless the trainer has moved sooner or further than weight_sync_steps says.
  for (LiveGroup* group : without_a_place(oldest_first(), schedule_)) drop(*group);
}

std::vector<LiveGroup*> Pipeline::oldest_first() {
  std::vector<LiveGroup*> order;
  order.reserve(groups_.size());
  for (auto& [id, group] : groups_) order.push_back(&group);
  std::ranges::sort(order, {},
                    [](const LiveGroup* group) { return std::tuple(group->version, !group->ready(), group->id); });
  return order;
}

std::int64_t Pipeline::most_tokens_unseen(const LiveGroup& group) const {
  return std::int64_t{group.unfinished} * options_.max_completion_length;
}

bool Pipeline::worth_waiting_for(std::span<LiveGroup* const> groups) const {
  if (std::ranges::all_of(groups, &LiveGroup::ready)) return false;
  std::int64_t loss = ledger_.stale + unseen_stale_tokens_;
  for (const LiveGroup* group : groups) loss += group->tokens() + most_tokens_unseen(*group);
  return static_cast<double>(loss) > kStaleShare * static_cast<double>(ledger_.generated);
}

void Pipeline::drop(LiveGroup& group) {
  Cancellation& cancellation = cancellations_.emplace_back();
  cancellation.reason = fmt::format("prompt {} began at version {}, and max_staleness = {} leaves no step for it",
                                    group.prompt.id, group.version, options_.max_staleness);
  for (int index = 0; index < options_.num_generations; ++index) {
    if (attempts_.is_open({group.id, index})) cancellation.open_requests.push_back({group.id, index});
    attempts_.remove({group.id, index});
    if (options_.episodes) hand_to_player(Turn::Kind::kAbandoned, {group.id, index});
    open_requests_.erase({group.id, index});
  }
  ledger_.stale += group.tokens();
  unseen_stale_tokens_ += most_tokens_unseen(group);
  interval_.stale_samples += std::ssize(group.samples);
  dropped_prompts_.push_back(std::move(group.prompt));
  groups_.erase(GroupId{group.id});
}

Batch Pipeline::hand_over(std::vector<LiveGroup> groups, Seconds now) {
  backpressure_.set(0, now);
  const Interval interval = std::exchange(interval_, {.start = now});
  const Seconds ready_at = std::ranges::max_element(groups, {}, &LiveGroup::ready_at)->ready_at;
  lookahead_.record(
      {.starved = interval.starved, .spare_groups = count(Stage::kReady), .slack = *interval.asked_at - ready_at}, now);

  for (const LiveGroup& group : groups) {
    for (const Sample& sample : group.samples)
      (sample.advantage != 0 ? ledger_.trained : ledger_.no_signal) += std::ssize(sample.tokens);
  }
  std::size_t queued_samples = 0;
  for (const auto& [id, group] : groups_) queued_samples += group.ready() ? group.samples.size() : 0;

  Batch batch{.metrics = batch_metrics(groups, ledger(), version(), now), .failed_prompts = interval.failed_prompts};
  const double elapsed = (now - *interval.start).count();
  batch.metrics.merge(replica_metrics_.take());
  batch.metrics.insert({{"perf/rollout_wait_s", (now - *interval.asked_at).count()},
                        {"rollout/backpressure_s", backpressure_.take(now)},
                        {"rollout/generated_tok_s", interval.generated_tokens / elapsed},
                        {"rollout/inflight", attempts_.open_count()},
                        {"rollout/inflight_cap", limit_.value()},
                        {"rollout/inflight_mean", request_seconds_.take(now) / elapsed},
                        {"rollout/inflight_block_s", held_by_limit_.take(now)},
                        {"rollout/staleness_block_s", held_by_staleness_.take(now)},
                        {"rollout/saturated_s", saturated_.take(now)},
                        {"sync/lag_s", lag_.take()},
                        {"rollout/score_queue_size", count(Stage::kUnscored)},
                        {"rollout/score_failed_total", interval.failed_scorings},
                        {"rollout/vllm_retry_total", interval.retries},
                        {"sample/dropped_failed_total", interval.failed_samples},
                        {"sample/dropped_stale_total", interval.stale_samples},
                        {"sample/rollout_queue_size", queued_samples}});
  for (LiveGroup& group : groups) {
    std::erase_if(group.samples, [](const Sample& sample) { return std::isnan(sample.reward); });
    for (Sample& sample : group.samples) {
      if (masked(sample)) sample = {.reward = sample.reward, .truncated = true};
    }
    batch.groups.push_back({group.prompt.id, std::move(group.prompt.tokens), std::move(group.samples)});
  }
  return batch;
}

void Pipeline::check_stall(Seconds now) const {
  if (!interval_.asked_at || !attempts_.empty() || now - last_progress_ < options_.stall_timeout) return;
  const bool unscored = count(Stage::kReady) < std::ssize(groups_);
  // With prompts and nothing to score, the wait is for a version, which has a deadline of its own.
  if (!unscored && !prompts_.empty()) return;
  throw Error("the trainer has waited {:g} s for {}", options_.stall_timeout.count(), unscored ? "rewards" : "prompts");
}

Ledger Pipeline::ledger() const {
  const Ledger& start = options_.start_ledger;
  Ledger ledger{.generated = start.generated + ledger_.generated,
                .trained = start.trained + ledger_.trained,
                .stale = start.stale + start.pending + ledger_.stale,
                .no_signal = start.no_signal + ledger_.no_signal,
                .failed = start.failed + ledger_.failed};
  for (const auto& [id, group] : groups_) ledger.pending += group.tokens();
  return ledger;
}

std::int64_t Pipeline::count(LiveGroup::Stage stage) const {
  return std::ranges::count_if(groups_, [stage](const auto& entry) { return entry.second.stage == stage; });
}

}  // namespace noria::rollout
