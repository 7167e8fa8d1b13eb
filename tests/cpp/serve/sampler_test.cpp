#include "noria/serve/sampler.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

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
