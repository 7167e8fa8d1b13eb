#include "noria/train/packing.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <set>

namespace noria::train {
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
  const std::vector<Row> rows = pack(groups, 100);
  ASSERT_EQ(rows.size(), 1);
  EXPECT_EQ(rows[0].layout.tokens, (Tokens{1, 2, 3, 7, 8, 9, 4, 5}));
  EXPECT_EQ(rows[0].targets.size(), 11);
}

TEST(Packing, KeepsAGroupWholeAndAttentionLinearInTheRow) {
  std::vector<rollout::Group> groups;
  for (Token g = 0; g < 40; ++g) {
    groups.push_back({.prompt = counting(100 * g, 20)});
    for (Token s = 0; s < 4; ++s) groups.back().samples.push_back(sample(counting(s, 11)));
  }
  for (const std::int64_t budget : {100, 2400}) {
    std::int64_t tokens = 0, pairs = 0;
    for (const Row& row : pack(groups, budget)) {
      tokens += std::ssize(row.layout.tokens);
      for (const auto& span : row.layout.spans) pairs += span.queries * std::ssize(span.slots);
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
            const Tokens& reply = added.insertions.emplace_back(rollout::Insertion{i, some_tokens()}).tokens;
            history.insert(history.end(), reply.begin(), reply.end());
          }
          history.push_back(added.tokens[i]);
          if (added.advantage != 0) expected.emplace(history, added.advantage);
        }
      }
    }
    const auto budget = static_cast<std::int64_t>(1 + random() % 30);
    for (const Row& row : pack(groups, budget)) {
      EXPECT_TRUE(std::ssize(row.layout.tokens) <= budget || row.samples == 1);
      std::vector<Tokens> histories;
      for (const auto& span : row.layout.spans) {
        ASSERT_EQ(span.first_query, histories.size());
        Tokens history;
        for (const std::int64_t slot : span.slots) {
          history.push_back(row.layout.tokens.at(slot));
          if (std::ssize(history) > span.context()) histories.push_back(history);
          ASSERT_EQ(histories.at(slot), history);
        }
      }
      for (const Target& target : row.targets) {
        Tokens history = histories.at(target.position);
        history.push_back(target.token);
        actual.emplace(history, target.advantage);
      }
    }
    ASSERT_EQ(actual, expected) << "round " << round;
  }
}

}  // namespace
}  // namespace noria::train
