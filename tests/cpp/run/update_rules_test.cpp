#include "noria/run/update_rules.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "noria/run/reward_watch.h"

namespace noria::run {
namespace {

TEST(OverflowGuard, StopsAdamBeforeAWeightPassesTheLimit) {
  std::mt19937 random(1);
  for (const auto& [beta1, beta2] : {std::pair{0.9, 0.999}, {0.9, 0.95}, {0.0, 0.5}, {0.9, 0.5}}) {
    const OptimizerOptions options{.learning_rate = 3, .adam_beta1 = beta1, .adam_beta2 = beta2, .adam_epsilon = 0.1};
    OverflowGuard guard(options, 1000);
    double weight = 0, mean = 0, square = 0;
    const auto train = [&] {
      for (int step = 0; step < 100'000; ++step) {
        // Rare large gradients make the largest steps.
        const double gradient = random() % 20 == 0 ? 1 : 0.01;
        guard.check(step, gradient, [&] { return std::abs(weight); });
        mean = std::lerp(gradient, mean, options.adam_beta1);
        square = std::lerp(gradient * gradient, square, options.adam_beta2);
        weight += 3 * mean / (1 - std::pow(options.adam_beta1, step + 1)) /
                  (std::sqrt(square / (1 - std::pow(options.adam_beta2, step + 1))) + 0.1);
      }
    };
    EXPECT_THROW(train(), NotFinite);
    EXPECT_LT(weight, 1000);
    EXPECT_GT(weight, 900);
  }
}

TEST(OverflowGuard, MeasuresAnOrdinaryRunOnce) {
  OverflowGuard guard({.learning_rate = 1e-3}, 65504);
  int measured = 0;
  for (int step = 0; step < 100'000; ++step) guard.check(step, 1, [&] { return ++measured; });
  EXPECT_EQ(measured, 1);
}

TEST(RewardWatch, VouchesForMostStepsOfANoisyRunAndForNoneAfterItsCollapse) {
  std::mt19937 random(1);
  RewardWatch watch;
  const auto vouched = [&](double success) {
    int count = 0;
    for (int step = 0; step < 200; ++step) {
      std::vector<rollout::Group> groups(16);
      for (rollout::Group& group : groups) {
        const bool solved = std::bernoulli_distribution(success)(random);
        group.samples.resize(8, {.reward = solved ? 1.0 : 0.0});
      }
      count += watch.holds_up(groups) ? 1 : 0;
    }
    return count;
  };
  EXPECT_GT(vouched(0.4), 100);
  EXPECT_GT(vouched(0.8), 100);
  EXPECT_EQ(vouched(0.2), 0);
  EXPECT_FALSE(watch.holds_up({}));
}

}  // namespace
}  // namespace noria::run
