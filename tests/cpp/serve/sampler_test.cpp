#include "noria/serve/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

namespace noria::serve {
namespace {

// Spread over several of the sampler's runs, and the very last token.
const std::map<Token, double> kProbabilities = {{0, 0.1}, {255, 0.4}, {256, 0.3}, {700, 0.15}, {999, 0.05}};

std::vector<float> logits() {
  std::vector<float> values(1000, -200);
  for (const auto& [token, p] : kProbabilities) values[token] = static_cast<float>(std::log(p) + 3);
  return values;
}

// Draws along seeds and along positions, and checks both the frequencies and the reported logprobs.
void expect_distribution(Sampling sampling, std::map<Token, double> weights, const Tokens& banned = {}) {
  constexpr int kDraws = 4000;
  double total = 0;
  for (const auto& [token, weight] : weights) total += weight;
  std::map<Token, double> counts;
  for (int i = 0; i < kDraws; ++i) {
    sampling.seed = i / 40;
    std::vector<float> values = logits();
    const Sampled sampled = sample(values, sampling, Tokens(1 + i % 40, 255), banned).value();
    ASSERT_TRUE(weights.contains(sampled.token)) << sampled.token;
    ASSERT_NEAR(sampled.logprob, std::log(weights[sampled.token] / total), 1e-5);
    ++counts[sampled.token];
  }
  for (const auto& [token, weight] : weights) {
    const double p = weight / total;
    EXPECT_NEAR(counts[token] / kDraws, p, 4 * std::sqrt(p * (1 - p) / kDraws)) << token;
  }
}

TEST(Sampler, DrawsFromTheDistributionThatItReports) {
  expect_distribution({}, kProbabilities);
  expect_distribution({.temperature = 0.5}, {{0, 0.01}, {255, 0.16}, {256, 0.09}, {700, 0.0225}, {999, 0.0025}});
  expect_distribution({.top_p = 0.8}, {{255, 0.4}, {256, 0.3}, {700, 0.15}});
  expect_distribution({.top_k = 2}, {{255, 0.4}, {256, 0.3}});
  expect_distribution({.top_p = 0.8, .top_k = 3}, {{255, 0.4}, {256, 0.3}});
  expect_distribution({.min_p = 0.2}, {{0, 0.1}, {255, 0.4}, {256, 0.3}, {700, 0.15}});
  expect_distribution({}, {{0, 0.1}, {999, 0.05}}, {255, 256, 700});
  auto penalised = kProbabilities;
  penalised[255] = std::exp((std::log(0.4) + 3) / 2 - 3);
  expect_distribution({.repetition_penalty = 2}, penalised);
}

// By a sort of the whole vocabulary.
Tokens plain_candidates(const std::vector<float>& values, const Sampling& sampling) {
  Tokens order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](Token token) { return values[token]; });
  const auto weight = [&, best = values[order[0]]](Token token) {
    return std::exp((values[token] - best) / sampling.temperature);
  };
  std::erase_if(order, [&](Token token) { return weight(token) < sampling.min_p; });
  if (sampling.top_k > 0) order.resize(std::min(sampling.top_k, std::ssize(order)));
  double lacking = 0;
  for (const Token token : order) lacking += sampling.top_p * weight(token);
  Tokens kept;
  while (kept.size() < order.size() && lacking > 0) lacking -= weight(kept.emplace_back(order[kept.size()]));
  std::ranges::sort(kept);
  return kept;
}

TEST(Sampler, ReportsTheCandidatesThatASortWouldFindAlsoAmongTies) {
  std::mt19937 random(1);
  for (std::size_t round = 0; round < 240; ++round) {
    std::vector<float> values(3001);
    for (float& value : values) value = std::round(std::normal_distribution<float>(0, 16)(random)) / 8;
    // Every token then passes the bar of those before it.
    if (round % 7 == 0) std::ranges::sort(values);
    const Sampling sampling{.temperature = 0.7,
                            .top_p = std::array{1.0, 0.9, 1e-6}[round % 3],
                            .top_k = std::array{0, 1, 20, 1024, 5000}[round % 5],
                            .min_p = round % 2 == 0 ? 0 : 0.01,
                            .seed = round,
                            .reports_candidates = true};
    if (!sampling.truncates()) continue;
    const Tokens expected = plain_candidates(values, sampling);
    const Sampled sampled = sample(values, sampling, {}, {}).value();
    ASSERT_EQ(sampled.candidates, expected) << "round " << round;
    EXPECT_TRUE(std::ranges::binary_search(expected, sampled.token));
  }
}

TEST(Sampler, GreedyReportsPlainLogprobsAndTheRunnersUp) {
  std::vector<float> values = logits();
  const Sampled sampled = sample(values, {.temperature = 0, .logprobs = 2}, {}, {}).value();
  EXPECT_EQ(sampled.token, 255);
  ASSERT_EQ(sampled.top.size(), 2);
  EXPECT_EQ(sampled.top[1].first, 256);
  EXPECT_NEAR(sampled.top[1].second, std::log(0.3), 1e-5);
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  for (const float bad : {NAN, INFINITY}) {
    std::vector<float> values = logits();
    values[400] = bad;
    EXPECT_FALSE(sample(values, {}, {}, {}).has_value());
  }
}

}  // namespace
}  // namespace noria::serve
