#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <set>

#include "noria/rollout/pipeline.h"

namespace noria::rollout {

inline Outcome completed(std::size_t tokens, Version version) {
  return {.sample = {.tokens = Tokens(tokens, 1),
                     .logprobs = std::vector<float>(tokens, -1),
                     .versions = std::vector(tokens, version)}};
}

inline void expect_closed(const Ledger& ledger) {
  EXPECT_EQ(ledger.generated, ledger.trained + ledger.stale + ledger.no_signal + ledger.failed + ledger.pending);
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
};

// A whole run of the real Pipeline on simulated time, which checks the invariants at each step.
class Simulation {
 public:
  Simulation(Options options, const World& world) : options_(std::move(options)), world_(world) {
    options_.validate();
    advance();
    while (!events_.empty()) {
      const auto event = events_.extract(events_.begin());
      now = event.key();
      event.mapped()();
      advance();
    }
    EXPECT_TRUE(pipeline_.finished()) << "stuck after step " << step_;
    ledger = pipeline_.ledger();
    expect_closed(ledger);
    EXPECT_EQ(ledger.pending, 0);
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
  void after(double delay, std::function<void()> event) { events_.emplace(now + Seconds(delay), std::move(event)); }
  double uniform() { return std::uniform_real_distribution<>()(random_); }

  void advance() {
    if (!training_) train();
    for (const auto& cancellation : pipeline_.take_cancellations()) {
      for (const SampleKey key : cancellation.open_requests) cancelled_tokens += open_.extract(key).mapped();
    }
    for (;;) {
      while (pipeline_.prompts_wanted() > 0) pipeline_.add_prompt({next_prompt_++, {1}});
      const auto task = pipeline_.next_task(served_, now);
      if (!task) break;
      generate(task->key);
    }
    EXPECT_LE(std::ssize(open_), options_.max_inflight_tasks);
    if (!scoring_) score();
    // Stands in for the real loop's tick, which ends waits that no event does.
    if (events_.empty() && !pipeline_.finished() && ++idle_ticks_ < 100'000) after(0.01, [] {});
  }

  void generate(SampleKey key) {
    const double length = std::lognormal_distribution(std::log(100.0), world_.length_sigma)(random_);
    const int tokens = std::clamp(static_cast<int>(length), 1, options_.max_completion_length);
    Outcome outcome = completed(tokens, served_);
    const bool fails = uniform() < world_.failure_rate;
    if (fails) outcome.kind = Outcome::Kind::kFailed;
    open_[key] = tokens;
    after(tokens * world_.token, [this, key, outcome, fails] {
      open_.erase(key);
      pipeline_.finish(key, outcome, now);
      if (fails) after(options_.retry_delay.count() * 4, [] {});
    });
  }

  void score() {
    const auto group = pipeline_.take_unscored(now);
    if (!group) return;
    scoring_ = true;
    std::vector<double> rewards(group->completions.size());
    for (double& reward : rewards) reward = uniform() < 0.05 ? NAN : std::round(uniform());
    after(world_.reward, [this, id = group->id, rewards] {
      pipeline_.score(id, {.rewards = rewards}, now);
      scoring_ = false;
    });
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
      if (++step_ % options_.weight_sync_steps != 0) return;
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
  std::map<SampleKey, int> open_;
  std::int64_t next_prompt_ = 0;
  std::int64_t step_ = options_.start_step;
  Version version_ = options_.start_version;
  Version served_ = version_;
  int idle_ticks_ = 0;
  bool training_ = false;
  bool scoring_ = false;
  bool publishing_ = false;
};

}  // namespace noria::rollout
