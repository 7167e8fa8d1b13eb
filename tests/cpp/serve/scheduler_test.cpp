#include "noria/serve/scheduler.h"

#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <random>

namespace noria::serve {
namespace {

// Stands in for the model: a slot holds a digest of the weights and of every token up to it, as real keys do.
class Simulation {
 public:
  explicit Simulation(const SchedulerOptions& options)
      : scheduler(options),
        options_(options),
        store_(options.blocks * kBlockTokens),
        states_(options.max_sequences + options.snapshots.value_or(0)) {}

  void add(Tokens prompt, std::int64_t max_tokens, const Scope& scope = {},
           std::optional<std::int64_t> scored_from = {}) {
    const std::int64_t length = std::ssize(prompt);
    open[next_id_] = {max_tokens, scope.weights * 977 + scope.salt.size(), scored_from.value_or(length), length};
    scheduler.add(next_id_++, std::move(prompt), scope, true, scored_from);
  }

  void step(bool admit_new = true) {
    const Plan plan = scheduler.plan(admit_new);
    ASSERT_LE(std::ssize(plan.layout.tokens), options_.max_step_tokens);
    ASSERT_LE(std::ssize(plan.entries), options_.max_sequences);
    computed += std::ssize(plan.layout.tokens);
    for (const auto& [from, to, count] : plan.copies) std::copy_n(&store_.at(from), count, &store_.at(to));
    for (const auto& [from, to, count] : plan.state_copies) states_.at(to) = states_.at(from);
    for (const bool writing : {true, false}) {
      for (std::size_t i = 0; i < plan.entries.size(); ++i) {
        const AttentionSpan& span = plan.layout.spans[i];
        const Tokens& tokens = scheduler.tokens(plan.entries[i].id);
        std::uint64_t digest = open.at(plan.entries[i].id).scope_digest + 1'000'003 * base_version;
        for (std::int64_t p = 0; p < std::ssize(span.slots); ++p) {
          const bool fresh = p >= span.context();
          if (writing && p > 0 && p == span.context() && options_.snapshots) {
            ASSERT_EQ(states_.at(plan.states.at(i).cell), digest);
          }
          digest = digest * 6364136223846793005 + 1 +
                   (fresh ? plan.layout.tokens[span.first_query + p - span.context()] : tokens[p]);
          if (writing && fresh) store_.at(span.slots[p]) = digest;
          ASSERT_TRUE(writing || store_.at(span.slots[p]) == digest) << "position " << p;
        }
        ASSERT_EQ(plan.entries[i].samples, span.slots.size() == tokens.size());
        if (!writing || !options_.snapshots) continue;
        states_.at(plan.states.at(i).cell) = digest;
        if (const auto cell = plan.states[i].snapshot) states_.at(*cell) = digest;
      }
    }
    Plan returned = plan;
    scheduler.complete(returned);
    std::int64_t all_scores = 0, seats = std::ssize(plan.entries);
    for (std::size_t i = 0; const auto& [id, samples, scores, first_scored, twins] : plan.entries) {
      const AttentionSpan& span = plan.layout.spans[i++];
      ASSERT_LE(all_scores += scores, options_.max_sequences);
      if (scores > 0) {
        ASSERT_EQ(first_scored, open.at(id).next_scored);
        ASSERT_LE(scores + samples, span.queries);
        ASSERT_EQ(first_scored - 1 + scores + samples, std::ssize(span.slots));
        open.at(id).next_scored += scores;
      }
      for (const SequenceId twin : twins) {
        ASSERT_TRUE(samples);
        ASSERT_EQ(scheduler.tokens(twin), scheduler.tokens(id));
        ASSERT_EQ(open.at(twin).scope_digest, open.at(id).scope_digest);
        ASSERT_EQ(scheduler.computed_slots(twin), span.slots);
        ASSERT_LE(++seats, options_.max_sequences);
        ++shared_draws;
        draw(twin);
      }
      ASSERT_EQ(scheduler.computed_slots(id), span.slots);
      if (samples) draw(id);
    }
  }

  void draw(SequenceId id) {
    ASSERT_EQ(open.at(id).next_scored, open.at(id).prompt_length);
    scheduler.append(id, next_token(id, std::ssize(scheduler.tokens(id))));
    if (--open.at(id).tokens_left == 0) remove(id);
  }

  void remove(SequenceId id) {
    scheduler.remove(id);
    open.erase(id);
  }

  void drain() {
    for (int steps = 0; !open.empty() && !::testing::Test::HasFailure(); ++steps) {
      ASSERT_LT(steps, 100'000);
      step();
    }
  }

  struct Request {
    std::int64_t tokens_left;
    std::uint64_t scope_digest;
    std::int64_t next_scored, prompt_length;
  };
  Scheduler scheduler;
  std::map<SequenceId, Request> open;
  std::function<Token(SequenceId, std::int64_t place)> next_token = [](SequenceId id, std::int64_t) {
    return static_cast<Token>(id % 2);
  };
  std::int64_t computed = 0, shared_draws = 0;
  std::uint64_t base_version = 0;

 private:
  SchedulerOptions options_;
  std::vector<std::uint64_t> store_, states_;
  SequenceId next_id_ = 0;
};

Tokens counting(std::size_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), 10);
  return tokens;
}

TEST(Scheduler, AGroupThatArrivesAtOnceComputesItsPromptOnce) {
  for (const std::int64_t length : {10, 16, 17, 64, 300}) {
    Simulation simulation({100, 64, 128});
    for (int i = 0; i < 8; ++i) simulation.add(counting(length), 1);
    simulation.drain();
    EXPECT_EQ(simulation.computed, length);
  }
}

TEST(Scheduler, SamplesCostOnePassForAsLongAsTheyAgree) {
  for (std::int64_t parting = 0; parting < 40; ++parting) {
    Simulation simulation({100, 64, 128});
    simulation.next_token = [&](SequenceId id, std::int64_t place) { return place == 20 + parting && id >= 5; };
    for (int i = 0; i < 8; ++i) simulation.add(counting(20), 40);
    simulation.drain();
    EXPECT_EQ(simulation.computed, 20 + 39 + (39 - parting));
  }
}

TEST(Scheduler, ATwinOutlivesTheSequenceThatItFollowed) {
  Simulation simulation({100, 64, 128});
  simulation.next_token = [](SequenceId, std::int64_t) { return 0; };
  for (const std::int64_t length : {3, 30, 30}) simulation.add(counting(20), length);
  simulation.drain();
  EXPECT_EQ(simulation.computed, 20 + 29);
}

TEST(Scheduler, OnlySequencesWithoutASeatCountAsWaiting) {
  for (const std::int64_t seats : {64, 12}) {
    Simulation simulation({100, seats, 512});
    for (Token prompt = 0; prompt < 2; ++prompt) {
      Tokens tokens = counting(50);
      tokens.resize(60, prompt);
      for (int i = 0; i < 8; ++i) simulation.add(tokens, 2);
    }
    simulation.step();
    EXPECT_EQ(simulation.computed, 60);
    EXPECT_EQ(simulation.scheduler.stats().waiting, seats == 64 ? 0 : 4);
  }
}

TEST(Scheduler, WithRecurrentStateAGroupsPromptIsComputedOnceAndATemplateTwice) {
  Simulation simulation({100, 64, 128, 8});
  for (Token prompt = 0; prompt < 6; ++prompt) {
    Tokens tokens = counting(50);
    tokens.resize(70, prompt);
    for (int i = 0; i < 8; ++i) simulation.add(tokens, 1);
  }
  simulation.drain();
  EXPECT_EQ(simulation.computed, 2 * 50 + 6 * (20 + 7));
  EXPECT_EQ(simulation.scheduler.stats().cached_tokens, 48 * 70 - simulation.computed);
}

TEST(Scheduler, ARunnerWithoutACacheIsCreditedWithNoHits) {
  Simulation simulation({.blocks = 100, .max_sequences = 64, .max_step_tokens = 128, .shares_prefixes = false});
  for (int i = 0; i < 8; ++i) simulation.add(counting(40), 1);
  simulation.drain();
  EXPECT_EQ(simulation.computed, 8 * 40);
  EXPECT_EQ(simulation.scheduler.stats().cached_tokens, 0);
}

TEST(Scheduler, NothingIsReusedAcrossWeightsSaltsOrAReset) {
  Simulation simulation({100, 64, 512});
  for (const Scope& scope : {Scope{}, Scope{1}, Scope{0, "salt"}}) {
    simulation.add(counting(40), 1, scope);
    simulation.drain();
  }
  simulation.add(counting(40), 3, {2});
  simulation.step();
  simulation.scheduler.reset_cache(false);
  simulation.drain();
  simulation.add(counting(40), 1, {2});
  simulation.drain();
  EXPECT_EQ(simulation.scheduler.stats().cached_tokens, 0);
  EXPECT_EQ(simulation.computed, 5 * 40 + 2);
}

TEST(Scheduler, EachScoredTokenGetsItsLogitsOnceDespiteTheCacheAndPreemption) {
  std::int64_t preemptions = 0, reused = 0;
  for (unsigned seed = 0; seed < 40 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
    Simulation simulation({9, 1 + below(8), 8 + below(40), seed % 2 == 0 ? std::nullopt : std::optional(4)});
    for (int i = 0; i < 30; ++i) {
      const std::int64_t length = 1 + below(70);
      simulation.add(counting(length), 1 + below(50), {}, i % 3 == 0 ? std::nullopt : std::optional(1 + below(length)));
      simulation.step();
    }
    simulation.drain();
    preemptions += simulation.scheduler.stats().preemptions;
    reused += simulation.scheduler.stats().cached_tokens;
  }
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(reused, 0);
}

TEST(Scheduler, DrainingFinishesWhatHasStartedAndNothingElse) {
  Simulation simulation({100, 2, 512});
  for (int i = 0; i < 3; ++i) simulation.add({1, 2}, 5);
  simulation.step();
  for (int i = 0; i < 20; ++i) simulation.step(false);
  EXPECT_EQ(simulation.open.size(), 1);
  EXPECT_EQ(simulation.scheduler.stats().waiting, 1);
}

TEST(Scheduler, EverySequenceReadsItsOwnKeysUnderPressure) {
  std::int64_t preemptions = 0, reused = 0, shared_draws = 0;
  for (unsigned seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };
    SchedulerOptions options{6 + below(12), 1 + below(8), 1 + below(90)};
    if (seed % 3 == 0) options.snapshots = 1 + below(4);
    Simulation simulation(options);
    simulation.next_token = [&](SequenceId, std::int64_t) { return below(8) == 0; };
    for (int event = 0; event < 150; ++event) {
      if (const std::int64_t kind = below(40); kind < 10) {
        Tokens prompt = counting(1 + below(55));
        prompt[below(std::ssize(prompt))] += static_cast<Token>(below(2));
        for (std::int64_t copies = below(4) == 0 ? 3 : 1; copies > 0; --copies)
          simulation.add(prompt, 1 + below(40), {static_cast<std::uint64_t>(below(2))});
      } else if (kind == 10 && !simulation.open.empty()) {
        simulation.remove(std::next(simulation.open.begin(), below(std::ssize(simulation.open)))->first);
      } else if (kind == 11) {
        ++simulation.base_version;
        simulation.scheduler.reset_cache(true);
      } else if (kind == 12) {
        simulation.scheduler.forget(1);
      } else {
        simulation.step();
      }
    }
    simulation.drain();
    const Scheduler::Stats stats = simulation.scheduler.stats();
    EXPECT_EQ(stats.cache_usage, 0);
    preemptions += stats.preemptions;
    reused += stats.cached_tokens;
    shared_draws += simulation.shared_draws;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(reused, 1000);
  EXPECT_GT(shared_draws, 1000);
}

}  // namespace
}  // namespace noria::serve
