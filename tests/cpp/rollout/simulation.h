#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <set>

#include "noria/rollout/pipeline.h"
#include "rollout/simulated_fleet.h"

namespace noria::rollout {

inline Outcome completed(std::size_t tokens, Version version) {
  return {.sample = {.tokens = Tokens(tokens, 1),
                     .logprobs = std::vector<float>(tokens, -1),
                     .versions = std::vector(tokens, version)}};
}

inline void expect_closed(const Ledger& ledger) {
  EXPECT_EQ(ledger.generated, ledger.trained + ledger.stale + ledger.no_signal + ledger.failed + ledger.pending);
  const Ledger::Requests& requests = ledger.requests;
  EXPECT_EQ(requests.sent, requests.completed + requests.failed + requests.cancelled + requests.open);
}

// The speeds of the stages around the pipeline, in seconds.
struct World {
  double step = 1;
  double token = 0.001;
  double publish = 0.05;  // The publisher takes the newest version each time, so a slow one skips some.
  double reward = 0.001;
  double length_sigma = 1;  // Lengths are log-normal around 100 tokens.
  double failure_rate = 0;
  unsigned seed = 1;

  // With no replicas, every request gets a token each `token` seconds, however many are open.
  int replicas = 0;
  Hardware hardware{};
  bool reports_load = true;
  std::map<std::int64_t, int> replicas_from_step{};
  int rewards_at_once = 1;
};

// A whole run of the real Pipeline on simulated time, which checks the invariants at each step.
class Simulation {
 public:
  Simulation(Options options, const World& world) : options_(std::move(options)), world_(world) {
    options_.validate();
    if (world_.replicas > 0) {
      resize_fleet(world_.replicas);
      run_fleet(0);
    }
    advance();
    while (!events_.empty()) {
      const auto event = events_.extract(events_.begin());
      now = event.key();
      event.mapped()();
      if (events_.empty() || events_.begin()->first > now) advance();
    }
    EXPECT_TRUE(pipeline_.finished()) << "stuck after step " << step_;
    ledger = pipeline_.ledger();
    expect_closed(ledger);
    EXPECT_EQ(ledger.pending, 0);
    EXPECT_EQ(ledger.requests.cancelled, cancelled_requests_);
  }

  double mean(const std::string& metric) const {
    double sum = 0;
    for (const auto& record : records) sum += record.at(metric);
    return sum / static_cast<double>(records.size());
  }

  Seconds now{};
  Ledger ledger;
  std::int64_t cancelled_tokens = 0;  // As if each cancelled request had run to its end.
  std::vector<metrics::Record> records;
  std::multiset<std::int64_t> trained_prompts;

 private:
  struct Request {
    int tokens = 0;
    Version version = 0;
    bool fails = false;
  };

  static std::uint32_t scramble(std::uint64_t value) {
    value *= 0x9E3779B97F4A7C15;
    return (value ^ (value >> 31)) * 0x9E3779B97F4A7C15 >> 32;
  }

  void after(double delay, std::function<void()> event) { events_.emplace(now + Seconds(delay), std::move(event)); }
  double uniform() { return std::uniform_real_distribution<>()(random_); }

  void advance() {
    if (!training_) train();
    for (const auto& cancellation : pipeline_.take_cancellations()) {
      for (const SampleKey key : cancellation.open_requests) {
        cancelled_tokens += open_.extract(key).mapped().tokens;
        ++cancelled_requests_;
        for (SimulatedReplica& replica : fleet_) replica.cancel(key);
      }
    }
    for (;;) {
      while (pipeline_.prompts_wanted() > 0) pipeline_.add_prompt({next_prompt_++, {1}});
      const auto task = pipeline_.next_task(served_, now);
      if (!task) break;
      generate(*task);
      EXPECT_LE(std::ssize(open_), pipeline_.limit().value());
    }
    if (options_.max_inflight_tasks > 0) {
      EXPECT_LE(std::ssize(open_), options_.max_inflight_tasks);
    }
    while (scoring_ < world_.rewards_at_once && score()) ++scoring_;
    // Stands in for the real loop's tick, which ends waits that no event does.
    if (events_.empty() && !pipeline_.finished() && ++idle_ticks_ < 100'000) after(0.01, [] {});
  }

  void generate(const Task& task) {
    const SampleKey key = task.key;
    // As with a real seed, a sample has the same length under any limit.
    std::minstd_rand own(scramble(world_.seed + (task.prompt.id * options_.num_generations + key.index) * 1'000'003));
    std::lognormal_distribution lengths(std::log(100.0), world_.length_sigma);
    const double length = fleet_.empty() ? lengths(random_) : lengths(own);
    const int tokens = std::clamp(static_cast<int>(length), 1, options_.max_completion_length);
    open_[key] = {tokens, served_, uniform() < world_.failure_rate};
    if (fleet_.empty()) return after(tokens * world_.token, [this, key] { answer(key); });
    route(key, tokens);
  }

  // A group stays on one replica, for its prompt's cache, unless that replica is far busier than the idlest.
  void route(SampleKey key, int tokens) {
    if (key.index == 0 || home_ >= fleet_.size() || fleet_[home_].inflight() > least_inflight_ + 8) {
      home_ = std::ranges::min_element(fleet_, {}, &SimulatedReplica::inflight) - fleet_.begin();
      least_inflight_ = fleet_[home_].inflight();
    }
    fleet_[home_].add(key, tokens);
  }

  void answer(SampleKey key) {
    const auto request = open_.extract(key);
    if (!request) return;
    Outcome outcome = completed(request.mapped().tokens, request.mapped().version);
    if (request.mapped().fails) {
      outcome.kind = Outcome::Kind::kFailed;
      after(options_.retry_delay.count() * 4, [] {});
    }
    pipeline_.finish(key, std::move(outcome), now);
  }

  // The requests of a replica that leaves go to the others, as the router's failover sends them.
  void resize_fleet(int replicas) {
    std::vector<SampleKey> orphans;
    for (; std::ssize(fleet_) > replicas; fleet_.pop_back()) {
      while (fleet_.back().inflight() > 0) fleet_.back().run(1, orphans);
    }
    while (std::ssize(fleet_) < replicas) fleet_.emplace_back(world_.hardware);
    for (const SampleKey key : orphans) route(key, open_.at(key).tokens);
  }

  void run_fleet(std::int64_t tick) {
    constexpr double kStepsPerTick = 8;
    constexpr int kTicksPerReading = 8;
    std::vector<SampleKey> finished;
    for (SimulatedReplica& replica : fleet_) replica.run(kStepsPerTick, finished);
    for (const SampleKey key : finished) answer(key);
    // The router's figures are one reading old.
    if (world_.reports_load && tick % kTicksPerReading == 0) {
      pipeline_.observe(std::exchange(reading_, {}), now);
      for (const SimulatedReplica& replica : fleet_) reading_.push_back(replica.load(std::to_string(reading_.size())));
    }
    if (!pipeline_.finished() && tick < 10'000'000)
      after(kStepsPerTick * world_.token, [this, tick] { run_fleet(tick + 1); });
  }

  bool score() {
    const auto group = pipeline_.take_unscored(now);
    if (!group) return false;
    std::vector<double> rewards(group->completions.size());
    for (double& reward : rewards) reward = uniform() < 0.05 ? NAN : std::round(uniform());
    after(world_.reward, [this, id = group->id, rewards] {
      pipeline_.score(id, {.rewards = rewards}, now);
      --scoring_;
    });
    return true;
  }

  void train() {
    const auto batch = pipeline_.take_batch(now);
    if (!batch) return;
    EXPECT_EQ(std::ssize(batch->groups), options_.groups_per_step);
    EXPECT_LE(batch->metrics.at("sample/rollout_queue_size"), options_.queue_maxsize);
    for (const Group& group : batch->groups) {
      trained_prompts.insert(group.prompt_id);
      for (const Sample& sample : group.samples) EXPECT_LE(version_ - sample.versions.front(), options_.max_staleness);
    }
    expect_closed(pipeline_.ledger());
    records.push_back(batch->metrics);
    training_ = true;
    after(world_.step, [this] {
      training_ = false;
      if (world_.replicas_from_step.contains(++step_)) resize_fleet(world_.replicas_from_step.at(step_));
      if (step_ % options_.weight_sync_steps != 0) return;
      pipeline_.set_version(++version_);
      publish();
    });
  }

  void publish() {
    if (served_ == version_ || std::exchange(publishing_, true)) return;
    after(world_.publish, [this, version = version_] {
      served_ = version;
      publishing_ = false;
      publish();
    });
  }

  const Options options_;
  const World world_;
  Pipeline pipeline_{options_};
  std::mt19937 random_{world_.seed};
  std::multimap<Seconds, std::function<void()>> events_;
  std::map<SampleKey, Request> open_;
  std::vector<SimulatedReplica> fleet_;
  std::vector<ReplicaLoad> reading_;
  std::size_t home_ = 0;
  std::size_t least_inflight_ = 0;
  std::int64_t next_prompt_ = 0;
  std::int64_t cancelled_requests_ = 0;
  std::int64_t step_ = options_.start_step;
  Version version_ = options_.start_version;
  Version served_ = version_;
  int idle_ticks_ = 0;
  bool training_ = false;
  int scoring_ = 0;
  bool publishing_ = false;
};

}  // namespace noria::rollout
