#include "noria/run/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "noria/base/error.h"
#include "noria/run/group_words.h"
#include "noria/run/micro_batch_plan.h"

namespace noria::run {
namespace {

rollout::Sample sample(const Tokens& tokens, double advantage = 1) {
  return {.tokens = tokens, .logprobs = std::vector<float>(tokens.size()), .advantage = advantage};
}

Tokens counting(Token first, std::size_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

TEST(Packing, ComputesTemplatePromptAndCommonStartOnce) {
  const std::vector<rollout::Group> groups = {
      {.prompt = {1, 2, 3}, .samples = {sample({7, 8, 0}), sample({7, 9, 0}), sample({7, 8, 0})}},
      {.prompt = {1, 2, 4}, .samples = {sample({5, 0}), sample({6, 6, 0}, 0)}},
      {.prompt = {9, 9, 9}, .samples = {sample({5, 0}, 0), sample({6, 0}, 0)}}};
  const std::vector<MicroBatch> batches = pack(sort_samples(groups, false), 100);
  ASSERT_EQ(batches.size(), 1);
  EXPECT_EQ(batches[0].layout.tokens, (Tokens{1, 2, 3, 7, 8, 9, 4, 5}));
  EXPECT_EQ(batches[0].targets.size(), 11);
}

TEST(Packing, KeepsAGroupWholeAndAttentionLinearInTheRow) {
  std::vector<rollout::Group> groups;
  for (Token g = 0; g < 40; ++g) {
    groups.push_back({.prompt = counting(100 * g, 20)});
    for (Token s = 0; s < 4; ++s) groups.back().samples.push_back(sample(counting(s, 11)));
  }
  for (const std::int64_t budget : {100, 2400}) {
    std::int64_t tokens = 0, pairs = 0;
    for (const MicroBatch& batch : pack(sort_samples(groups, false), budget)) {
      tokens += std::ssize(batch.layout.tokens);
      for (const auto& span : batch.layout.spans) pairs += span.queries * std::ssize(span.slots);
    }
    EXPECT_EQ(tokens, 40 * (20 + 4 * 10));
    EXPECT_EQ(pairs, 40 * (30 * 30 + 3 * 10 * 30));
  }
}

TEST(Packing, EveryTargetSeesExactlyItsOwnHistory) {
  std::mt19937 random(3);
  const auto some_tokens = [&] {
    Tokens tokens(1 + random() % 6);
    for (Token& token : tokens) token = static_cast<Token>(random() % 2);
    return tokens;
  };
  for (int round = 0; round < 300; ++round) {
    std::vector<rollout::Group> groups(1 + random() % 5);
    std::multiset<std::pair<Tokens, float>> expected, actual;
    for (rollout::Group& group : groups) {
      group.prompt = some_tokens();
      for (std::size_t s = random() % 5; s > 0; --s) {
        auto& added = group.samples.emplace_back(sample(some_tokens(), static_cast<double>(random() % 4)));
        Tokens history = group.prompt;
        for (std::size_t i = 0; i < added.tokens.size(); ++i) {
          if (random() % 4 == 0) {
            const std::size_t dropped = random() % 2 == 0 ? 0 : random() % (history.size() + 1);
            const Tokens& reply = added.insertions.emplace_back(rollout::Insertion{i, some_tokens(), dropped}).tokens;
            history.resize(history.size() - dropped);
            history.insert(history.end(), reply.begin(), reply.end());
          }
          history.push_back(added.tokens[i]);
          if (added.advantage != 0) expected.emplace(history, added.advantage);
        }
      }
    }
    const auto budget = static_cast<std::int64_t>(1 + random() % 30);
    const int ranks = 1 + round % 4;
    const std::vector<rollout::Group> received = from_words(to_words(groups));
    std::vector<MicroBatch> batches;
    for (int rank = 0; rank < ranks; ++rank) {
      const Forest share = share_of(sort_samples(rank == 0 ? groups : received, false), rank, ranks, {});
      std::ranges::move(pack(share, budget), std::back_inserter(batches));
    }
    for (const MicroBatch& batch : batches) {
      EXPECT_TRUE(std::ssize(batch.layout.tokens) <= budget ||
                  std::ranges::max(batch.targets, {}, &Target::sample).sample == 0);
      std::vector<Tokens> histories;
      for (const auto& span : batch.layout.spans) {
        ASSERT_EQ(span.first_query, histories.size());
        Tokens history;
        for (const std::int64_t slot : span.slots) {
          history.push_back(batch.layout.tokens.at(slot));
          if (std::ssize(history) > span.context()) histories.push_back(history);
          ASSERT_EQ(histories.at(slot), history);
        }
      }
      for (const Target& target : batch.targets) {
        Tokens history = histories.at(target.position);
        history.push_back(target.token);
        actual.emplace(history, target.advantage);
      }
    }
    ASSERT_EQ(actual, expected) << "round " << round;
  }
}

// Groups of 8 that share the first `system` tokens of their prompts, and nothing else.
std::vector<rollout::Group> distinct_groups(int count, std::size_t system, std::size_t prompt, std::size_t completion) {
  std::vector<rollout::Group> groups;
  for (Token g = 0; g < count; ++g) {
    groups.push_back({.prompt = counting(0, system)});
    std::ranges::copy(counting(g, prompt), std::back_inserter(groups.back().prompt));
    for (Token s = 0; s < 8; ++s) groups.back().samples.push_back(sample(counting(s, completion)));
  }
  return groups;
}

std::int64_t tokens_of(const MicroBatchPlan& plan) {
  std::int64_t tokens = 0;
  for (const MicroBatch& batch : plan.batches) tokens += std::ssize(batch.layout.tokens);
  return tokens;
}

TEST(Packing, ComputesEarlierTurnsOnce) {
  rollout::Group episodes{.samples = {sample({5, 6, 7, 0}), sample({5, 6, 8, 0})}};
  for (rollout::Sample& episode : episodes.samples) episode.insertions = {{0, counting(10, 30)}, {2, counting(50, 20)}};
  const std::vector<MicroBatch> batches = pack(sort_samples({&episodes, 1}, false), 100);
  ASSERT_EQ(batches.size(), 1);
  EXPECT_EQ(batches[0].layout.tokens.size(), 30 + 2 + 20 + 2);
}

TEST(Packing, TargetsAtOnePositionKeepTheirOwnCandidates) {
  rollout::Group group{.prompt = {1}, .samples = {sample({5, 6}), sample({5, 7})}};
  group.samples[0].candidates = {{4, 5}, {6}};
  group.samples[1].candidates = {{5, 8, 9}, {6, 7}};
  const std::vector<rollout::Group> received = from_words(to_words({&group, 1}));
  const std::vector<MicroBatch> batches = pack(sort_samples(received, false), 100);
  std::vector<Tokens> sets;
  for (const Target& target : batches.at(0).targets)
    sets.emplace_back(target.candidates.begin(), target.candidates.end());
  EXPECT_EQ(batches[0].positions.size(), 2);
  EXPECT_EQ(sets, (std::vector<Tokens>{{4, 5}, {5, 8, 9}, {6}, {6, 7}}));

  for (const std::vector<Tokens>& wrong : {std::vector<Tokens>{}, {Tokens{5}}, {Tokens{5}, Tokens{6}}}) {
    group.samples[1].candidates = wrong;
    EXPECT_THROW(sort_samples({&group, 1}, false), BadInput);
  }
}

TEST(Packing, APositionHasTheRouteOfTheFirstSampleThatKnowsIt) {
  using Experts = std::vector<std::int16_t>;
  rollout::Group group{.prompt = {1, 2},
                       .samples = {sample({3, 0}), sample({4, 0}), sample({5, 6, 0}), sample({7, 0})}};
  EXPECT_TRUE(pack(sort_samples({&group, 1}, false), 100).at(0).routes.empty());

  group.samples[1].routes = {2, {10, 11, 20, 21, 40, 41}};
  group.samples[2].routes = {2, {12, 13, 22, 23, 50, 51}};
  const std::vector<rollout::Group> received = from_words(to_words({&group, 1}));
  const MicroBatch whole = pack(sort_samples(received, false), 100).at(0);
  EXPECT_EQ(whole.layout.tokens, (Tokens{1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(whole.routes, (Experts{10, 11, 20, 21, -1, -1, 40, 41, 50, 51, -1, -1, -1, -1}));
  const std::vector<MicroBatch> singles = pack(sort_samples(received, false), 1);
  EXPECT_EQ(singles.at(2).routes, (Experts{12, 13, 22, 23, 50, 51, -1, -1}));
  EXPECT_TRUE(singles.at(3).routes.empty());

  group.samples[2].routes.width = 3;
  EXPECT_THROW(sort_samples({&group, 1}, false), BadInput);
}

TEST(Packing, ASampleWithBranchesCountsOnceAndHasOneLength) {
  rollout::Group group{.samples = {sample({5, 6, 7, 8})}};
  group.samples[0].insertions = {{0, {1, 2}}, {2, {}, 2}, {3, {3}, 2}};
  const std::vector<MicroBatch> batches = pack(sort_samples({&group, 1}, false), 100);
  ASSERT_EQ(batches.size(), 1);
  EXPECT_EQ(batches[0].layout.tokens, (Tokens{1, 2, 5, 3}));
  EXPECT_EQ(batches[0].samples, 1);
  ASSERT_EQ(batches[0].targets.size(), 4);
  for (const Target& target : batches[0].targets) EXPECT_EQ(target.sample_length, 4);
}

TEST(Packing, EachBranchHasItsOwnRoutes) {
  using Experts = std::vector<std::int16_t>;
  rollout::Group group{.samples = {sample({9, 9, 9})}};
  group.samples[0].insertions = {{0, {1, 2, 3}}, {1, {4}, 3, {12, 13}}, {2, {2, 5}, 2, {14}}};
  group.samples[0].routes = {1, {11, 22, 25}};
  const std::vector<rollout::Group> received = from_words(to_words({&group, 1}));
  std::vector<Experts> routes;
  for (const MicroBatch& single : pack(sort_samples(received, false), 1)) routes.push_back(single.routes);
  EXPECT_EQ(routes, (std::vector<Experts>{{11, 12, 13}, {11, 22, 25}, {11, 14}}));
}

TEST(Shares, AreEvenInCostWhenLengthsAreLongTailed) {
  std::mt19937 random(5);
  std::lognormal_distribution<> length(4, 1);
  std::vector<rollout::Group> groups = distinct_groups(32, 0, 50, 1);
  for (rollout::Group& group : groups) {
    for (rollout::Sample& s : group.samples) s = sample(counting(s.tokens[0], 1 + std::lround(length(random))));
  }
  const Cost cost{1, 0.002, 0.3};
  const auto cost_of = [&](int rank, int ranks) {
    return plan_micro_batches(share_of(sort_samples(groups, false), rank, ranks, cost), {}, {100'000, 100'000, 100'000},
                              cost)
        .cost;
  };
  for (int rank = 0; rank < 4; ++rank) EXPECT_LT(cost_of(rank, 4), 1.06 * cost_of(0, 1) / 4);
}

TEST(MicroBatchPlan, KeepsRowsShortUnlessAPrefixWouldBeComputedAgainAndAgain) {
  const MicroBatchLimits limits{1000, 50'000, 500'000};
  const std::vector<rollout::Group> plain = distinct_groups(16, 0, 60, 24),
                                    long_system = distinct_groups(16, 2000, 60, 24);
  EXPECT_EQ(plan_micro_batches(sort_samples(plain, false), {}, limits, {}).token_budget, 1000);
  const MicroBatchPlan plan = plan_micro_batches(sort_samples(long_system, false), {}, limits, {});
  EXPECT_EQ(tokens_of(plan), 2000 + 16 * (60 + 8 * 23));
  EXPECT_FALSE(plan.checkpoints(plan.batches[0]));
}

TEST(MicroBatchPlan, CheckpointsOnlyWhenSplittingWouldCostMore) {
  const MicroBatchLimits limits{1000, 500, 5000};
  const std::vector<rollout::Group> splittable = distinct_groups(4, 0, 20, 200),
                                    long_prompt = distinct_groups(4, 0, 480, 20);
  const MicroBatchPlan split = plan_micro_batches(sort_samples(splittable, false), {}, limits, {});
  EXPECT_EQ(split.token_budget, 500);
  for (const MicroBatch& batch : split.batches) EXPECT_FALSE(split.checkpoints(batch));
  const MicroBatchPlan whole = plan_micro_batches(sort_samples(long_prompt, false), {}, limits, {});
  EXPECT_EQ(tokens_of(whole), 4 * (480 + 8 * 19));
  for (const MicroBatch& batch : whole.batches) EXPECT_TRUE(whole.checkpoints(batch));

  const MicroBatchPlan never =
      plan_micro_batches(sort_samples(long_prompt, false), {.gradient_checkpointing = false}, limits, {});
  EXPECT_EQ(never.token_budget, 500);
  const MicroBatchPlan fixed = plan_micro_batches(sort_samples(splittable, false), {.token_budget = 2000}, limits, {});
  EXPECT_EQ(fixed.batches.size(), 4);
  EXPECT_TRUE(fixed.checkpoints(fixed.batches[0]));
}

}  // namespace
}  // namespace noria::run
