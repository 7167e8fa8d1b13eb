#include "noria/rollout/pipeline.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "noria/base/error.h"
#include "noria/rollout/batch_metrics.h"
#include "noria/rollout/turns.h"

namespace noria::rollout {

Pipeline::Pipeline(const Options& options, int sockets) : options_(options), limit_(options, sockets) {
  admission_.prefetch_for(limit_.value());
}

std::optional<Task> Pipeline::next_task(Version served, Seconds now) {
  metrics_.observe_versions(version(), served, now);
  const int limit = limit_.value();
  admission_.prefetch_for(limit);
  auto key = attempts_.open_next(limit, now);
  while (!key && attempts_.has_room(limit) && admit(served, now)) key = attempts_.open_next(limit, now);
  metrics_.observe_open_requests(attempts_.open_count(), now);
  if (!key) {
    note_standstill(served, now);
    return std::nullopt;
  }
  ++ledger_.requests.sent;
  metrics_.start_timing(*key, now);
  LiveGroup& group = groups_.at(key->group);
  Task task{.key = *key,
            .prompt = group.prompt,
            .temperature = options_.temperature,
            .max_tokens = options_.max_completion_length,
            .needs_candidates = options_.truncates(),
            .route_width = options_.route_width};
  if (!options_.episodes) return task;
  group.first_turn_at.try_emplace(key->index, now);
  auto& [ask, known_routes] = episodes_.call(*key);
  known_routes = routes_for(group.prompt.tokens, group.samples[key->index], ask.context);
  task.routes_from = known_routes.tokens();
  task.prompt.tokens.insert(task.prompt.tokens.end(), ask.context.begin(), ask.context.end());
  task.max_tokens = ask.max_tokens;
  task.turn = key->call + 1;
  task.stop = ask.stop;
  task.stop_token_ids = ask.stop_token_ids;
  return task;
}

bool Pipeline::admit(Version served, Seconds now) {
  std::optional<Prompt> prompt = admission_.admit(groups_.size(), served, now);
  if (!prompt) return false;
  const LiveGroup& group = groups_.add({.prompt = std::move(*prompt),
                                        .version = served,
                                        .unfinished = options_.num_generations,
                                        .samples = std::vector<Sample>(options_.num_generations),
                                        .admitted_at = now});
  for (int index = 0; index < options_.num_generations; ++index) {
    options_.episodes ? episodes_.begin({group.id, index}, group.prompt) : attempts_.add({group.id, index});
  }
  return true;
}

void Pipeline::note_standstill(Version served, Seconds now) {
  const bool has_room = attempts_.has_room(limit_.value());
  const bool has_place = admission_.has_place(groups_.size(), served);
  const bool held_by_limit =
      attempts_.any_due(now) || (!has_room && has_place && admission_.may_run_further_ahead(groups_.size()));
  if (held_by_limit) limit_.held_back();
  metrics_.observe_standstill({.held_by_limit = held_by_limit,
                               .held_by_staleness = !held_by_limit && !has_place,
                               .backpressure = has_room && batcher_.enough_ready(),
                               .saturated = limit_.saturated(attempts_.open_count())},
                              now);
}

void Pipeline::observe(std::span<const ReplicaLoad> replicas, Seconds now) {
  limit_.observe(FleetLoad::of(replicas), attempts_.open_count());
  metrics_.observe_replicas(replicas, now);
}

void Pipeline::finish(SampleKey key, Outcome outcome, Seconds now) {
  if (!attempts_.is_open(key)) return;
  LiveGroup& group = groups_.at(key.group);
  if (outcome.kind == Outcome::Kind::kRefused)
    throw BadInput("the server refused prompt {}: {}", group.prompt.id, outcome.cause);
  last_progress_ = now;
  const std::int64_t tokens = std::ssize(outcome.sample.tokens);
  ledger_.generated += tokens;
  metrics_.counts().generated_tokens += tokens;
  const TimedRequest request = metrics_.stop_timing(key, tokens, now);

  if (outcome.kind == Outcome::Kind::kComplete) {
    ++ledger_.requests.completed;
    limit_.answered(request, now);
    group.slowest_request = std::max(group.slowest_request, request.duration);
    attempts_.remove(key);
    if (options_.episodes) return add_turn(group, key, std::move(outcome.sample));
    group.samples[key.index] = std::move(outcome.sample);
  } else {
    ++(outcome.kind == Outcome::Kind::kTimedOut ? ledger_.requests.cancelled : ledger_.requests.failed);
    ledger_.failed += tokens;
    if (attempts_.retry(key, outcome.is_own_failure(), now)) {
      ++metrics_.counts().retries;
      return spdlog::debug("retrying sample {} of prompt {}: {}", key.index, group.prompt.id, outcome.cause);
    }
    leave_out(key, outcome.cause);
    if (options_.episodes) cancel(episodes_.abandon(key, group.prompt), outcome.cause);
  }
  finish_sample(group, now);
}

void Pipeline::add_turn(LiveGroup& group, SampleKey key, Sample turn) {
  Sample& sample = group.samples[key.index];
  auto& [ask, known_routes] = episodes_.call(key);
  append_turn(group.prompt.tokens, sample, ask.context, std::move(known_routes), turn);
  sample.truncated = turn.truncated;
  episodes_.answer(key, group.prompt, {std::move(turn.tokens), std::move(turn.logprobs), turn.truncated});
}

void Pipeline::continue_episode(SampleKey key, Ask ask) {
  if (!episodes_.is_open(key)) return;
  episodes_.ask(key, std::move(ask));
  attempts_.add(key);
}

void Pipeline::end_episode(SampleKey key, const std::optional<std::string>& failure, Seconds now) {
  if (!episodes_.is_open(key)) return;
  if (const auto waiting = episodes_.end(key); !waiting.empty()) cancel(waiting, "their episode has ended");
  last_progress_ = now;
  if (failure) leave_out(key, *failure);
  LiveGroup& group = groups_.at(key.group);
  const Seconds began = group.first_turn_at.try_emplace(key.index, now).first->second;
  group.slowest_request = std::max(group.slowest_request, now - began);
  finish_sample(group, now);
}

void Pipeline::cancel(const std::vector<SampleKey>& keys, std::string reason) {
  Cancellation& cancellation =
      cancellations_.emplace_back(Cancellation{.open_requests = {}, .reason = std::move(reason)});
  for (const SampleKey key : keys) {
    if (attempts_.is_open(key)) cancellation.open_requests.push_back(key);
    attempts_.remove(key);
    metrics_.drop_timing(key);
  }
  ledger_.requests.cancelled += std::ssize(cancellation.open_requests);
}

void Pipeline::leave_out(SampleKey key, const std::string& cause) {
  LiveGroup& group = groups_.at(key.group);
  // An episode's earlier turns go with it.
  ledger_.failed += std::ssize(std::exchange(group.samples[key.index], {}).tokens);
  // One line a step is enough to show the cause.
  spdlog::log(metrics_.counts().failed_samples++ == 0 ? spdlog::level::warn : spdlog::level::debug,
              "leaving out sample {} of prompt {}: {}", key.index, group.prompt.id, cause);
}

void Pipeline::finish_sample(LiveGroup& group, Seconds now) {
  if (--group.unfinished > 0) return;
  group.tokens() > 0 ? scoring_.enqueue(group, now) : failed_prompts_.push_back(groups_.remove(group.id).prompt.id);
}

void Pipeline::score(GroupId id, Scores scores, Seconds now) {
  LiveGroup* group = scoring_.taken(id);
  if (group == nullptr) return;
  scoring_.score(*group, std::move(scores), now);
  last_progress_ = now;
}

void Pipeline::fail_scoring(GroupId id, Seconds now) {
  if (scoring_.taken(id) == nullptr) return;
  const LiveGroup group = groups_.remove(id);
  ledger_.failed += group.tokens();
  metrics_.counts().failed_samples += std::ssize(group.samples);
  ++metrics_.counts().failed_scorings;
  failed_prompts_.push_back(group.prompt.id);
  last_progress_ = now;
}

std::optional<Batch> Pipeline::take_batch(Seconds now) {
  if (finished()) return std::nullopt;
  if (!wait_) {
    wait_ = Wait{.since = now, .starved = !batcher_.enough_ready()};
    last_progress_ = now;
    // Whatever the schedule expected, this is the version that the batch trains at.
    schedule_.set_version(version());
  }
  const auto choice = batcher_.choose(ledger_.generated - options_.start_ledger.generated);
  if (!choice) return std::nullopt;
  schedule_.take_batch();
  for (const GroupId id : choice->stale) drop(id);
  return hand_over(choice->trained, now);
}

void Pipeline::set_version(Version version) {
  if (version < schedule_.version())
    throw BadInput("the version cannot go back from {} to {}", schedule_.version(), version);
  schedule_.set_version(version);
  for (const GroupId id : batcher_.without_a_place()) drop(id);
}

void Pipeline::drop(GroupId id) {
  LiveGroup group = groups_.remove(id);
  std::vector<SampleKey> keys;
  for (int index = 0; index < options_.num_generations; ++index) {
    const SampleKey key{id, index};
    std::ranges::copy(options_.episodes ? episodes_.abandon(key, group.prompt) : std::vector{key},
                      std::back_inserter(keys));
  }
  cancel(keys, fmt::format("prompt {} began at version {}, and max_staleness = {} leaves no step for it",
                           group.prompt.id, group.version, options_.max_staleness));
  ledger_.stale += group.tokens();
  metrics_.counts().stale_samples += std::ssize(group.samples);
  batcher_.dropped(group);
  admission_.put_back(std::move(group.prompt));
}

Batch Pipeline::hand_over(std::span<const GroupId> ids, Seconds now) {
  using enum LiveGroup::Stage;
  std::vector<LiveGroup> groups;
  groups.reserve(ids.size());
  for (const GroupId id : ids) {
    for (const Sample& sample : groups.emplace_back(groups_.remove(id)).samples)
      (sample.advantage != 0 ? ledger_.trained : ledger_.no_signal) += std::ssize(sample.tokens);
  }
  const Wait wait = *std::exchange(wait_, std::nullopt);
  const Seconds ready_at = std::ranges::max_element(groups, {}, &LiveGroup::ready_at)->ready_at;
  admission_.trainer_came(
      {.starved = wait.starved, .spare_groups = groups_.count(kReady), .slack = wait.since - ready_at}, now);

  std::size_t queued_samples = 0;
  for (const GroupId id : groups_.in(kReady)) queued_samples += groups_.at(id).samples.size();
  Batch batch{.metrics = batch_metrics(groups, ledger(), version(), now),
              .failed_prompts = std::exchange(failed_prompts_, {})};
  batch.metrics.merge(metrics_.take(now));
  batch.metrics.insert({{"perf/rollout_wait_s", (now - wait.since).count()},
                        {"rollout/inflight", attempts_.open_count()},
                        {"rollout/inflight_cap", limit_.value()},
                        {"rollout/score_queue_size", groups_.count(kUnscored)},
                        {"sample/rollout_queue_size", queued_samples}});
  for (LiveGroup& group : groups) batch.groups.push_back(scoring_.for_training(std::move(group)));
  return batch;
}

void Pipeline::check_stall(Seconds now) const {
  if (!wait_ || !attempts_.empty() || now - last_progress_ < options_.stall_timeout) return;
  const bool unscored = groups_.count(LiveGroup::Stage::kReady) < groups_.size();
  // With prompts and nothing to score, the wait is for a version, which has a deadline of its own.
  if (!unscored && admission_.has_new_prompts()) return;
  throw Error("the trainer has waited {:g} s for {}", options_.stall_timeout.count(), unscored ? "rewards" : "prompts");
}

Ledger Pipeline::ledger() const {
  Ledger ledger = ledger_;
  for (const LiveGroup& group : groups_.all()) ledger.pending += group.tokens();
  ledger.requests.open = static_cast<std::int64_t>(attempts_.open_count());
  return ledger;
}

}  // namespace noria::rollout
