#include "noria/rollout/pipeline.h"

#include <gmock/gmock.h>

#include "noria/base/error.h"
#include "noria/rollout/advantages.h"
#include "noria/rollout/watchdog.h"
#include "rollout/simulation.h"

namespace noria::rollout {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

std::vector<double> advantages(const std::vector<double>& rewards, bool unbiased = false,
                               const std::string& scale = "group") {
  std::vector<Sample> group(rewards.size());
  std::ranges::transform(rewards, group.begin(), [](double reward) { return Sample{.reward = reward}; });
  assign_advantages(group, {.scale_rewards = scale, .unbiased_reward_std = unbiased});
  std::vector<double> result(group.size());
  std::ranges::transform(group, result.begin(), &Sample::advantage);
  return result;
}

TEST(Advantages, UseThePopulationStdOfTheScoredSamples) {
  EXPECT_THAT(advantages({1, NAN, 0, NAN}), Pointwise(DoubleNear(1e-7), {1.0, 0.0, -1.0, 0.0}));
  EXPECT_THAT(advantages({3, 0, 0}), Pointwise(DoubleNear(1e-7), {M_SQRT2, -M_SQRT1_2, -M_SQRT1_2}));
}

TEST(Advantages, UseTheSampleStdOnRequest) {
  const double size = 0.5 / (M_SQRT1_2 + 1e-4);
  EXPECT_THAT(advantages({1, NAN, 0}, true), Pointwise(DoubleNear(1e-7), {size, 0.0, -size}));
  EXPECT_THAT(advantages({NAN, 5}, true), Each(0));
}

TEST(Advantages, ByTheMeanAreTheSameAtAnyOffsetAndScale) {
  for (const auto& rewards : std::vector<std::vector<double>>{{1, 0, NAN, 0, 0}, {-30, -50, NAN, -50, -50}}) {
    EXPECT_THAT(advantages(rewards, false, "mean"), Pointwise(DoubleNear(1e-6), {3.0, -1.0, 0.0, -1.0, -1.0}));
  }
}

// For a policy that succeeds with probability p = sigmoid(logit), log p has the derivative 1 - p by the logit. Groups
// of n estimate the first n - 1 terms of log p = -(q + q^2/2 + ...), where q = 1 - p, and those have q - q^n.
TEST(Advantages, ByTheMeanEstimateTheGradientOfTheLogOfSuccess) {
  constexpr unsigned kSamples = 6;
  for (const double p : {0.02, 0.3, 0.9}) {
    double gradient = 0;
    for (unsigned outcome = 0; outcome < 1U << kSamples; ++outcome) {
      std::vector<double> rewards(kSamples);
      double odds = 1;
      for (unsigned i = 0; i < kSamples; ++i) {
        rewards[i] = (outcome >> i) & 1U;
        odds *= rewards[i] == 1 ? p : 1 - p;
      }
      const std::vector<double> weights = advantages(rewards, false, "mean");
      for (unsigned i = 0; i < kSamples; ++i) gradient += odds * weights[i] * (rewards[i] - p) / kSamples;
    }
    EXPECT_NEAR(gradient, (1 - p) - std::pow(1 - p, kSamples), 1e-6);
  }
}

TEST(Advantages, AreExactlyZeroWithoutADifference) {
  for (const char* scale : {"mean", "group", "none"}) {
    EXPECT_THAT(advantages({0.1, 0.1, 0.1}, false, scale), Each(0));
    EXPECT_THAT(advantages({NAN, NAN}, false, scale), Each(0));
    EXPECT_THAT(advantages({NAN, 5}, false, scale), Each(0));
  }
}

TEST(Schedule, NoVersionFromBeforeTheStartHasAPlace) {
  Options options;
  options.max_steps = 10, options.start_version = 1;
  Schedule schedule(options);
  EXPECT_EQ(schedule.places_for(0), 0);
  schedule.set_version(2);
  EXPECT_GT(schedule.places_for(1), 0);
}

class PipelineTest : public ::testing::Test {
 protected:
  std::vector<Task> tasks() {
    std::vector<Task> all;
    for (;;) {
      while (pipeline_.prompts_wanted() > 0) pipeline_.add_prompt({next_prompt_++, {1, 2}});
      auto task = pipeline_.next_task(pipeline_.version(), now_);
      if (!task) return all;
      all.push_back(std::move(*task));
    }
  }
  void complete(const std::vector<Task>& open) {
    for (const Task& task : open) pipeline_.finish(task.key, completed(10, pipeline_.version()), now_);
  }
  void score(const Scores& scores = {.rewards = {1, 0, 0, 0}}) {
    while (const auto group = pipeline_.take_unscored(now_)) pipeline_.score(group->id, scores, now_);
  }
  // The trainer asks before anything is ready, so that generation runs further ahead.
  bool step() {
    if (!pipeline_.take_batch(now_)) {
      complete(tasks());
      score();
      if (!pipeline_.take_batch(now_)) return false;
    }
    pipeline_.set_version(pipeline_.version() + 1);
    return true;
  }
  // Returns a request that is left open while the trainer takes as many steps as it can, up to 20.
  Task outlive(int steps_before) {
    for (int i = 0; i < steps_before; ++i) EXPECT_TRUE(step());
    std::vector<Task> open = tasks();
    while (open.empty() && step()) open = tasks();
    Task straggler = open.back();
    open.pop_back();
    complete(open);
    score();
    for (int i = 0; i < 20 && step(); ++i) continue;
    return straggler;
  }

  Options options_{.num_generations = 4, .max_completion_length = 10, .max_steps = 1000, .max_staleness = 2};
  Pipeline pipeline_{options_};
  std::int64_t next_prompt_ = 0;
  Seconds now_{};
};

TEST_F(PipelineTest, UnscoredSamplesAreLeftOutAndZeroAdvantagesStay) {
  complete(tasks());
  score({.rewards = {2, NAN, 0, 1}, .by_function = {{"f", {4, NAN, NAN, 2}}}});
  const Batch batch = pipeline_.take_batch(now_).value();
  ASSERT_EQ(batch.groups.at(0).samples.size(), 3);
  EXPECT_EQ(batch.groups[0].samples[2].advantage, 0);
  EXPECT_THAT(batch.groups[0].prompt, ElementsAre(1, 2));
  EXPECT_EQ(batch.metrics.at("reward"), 1);
  EXPECT_DOUBLE_EQ(batch.metrics.at("reward_std"), std::sqrt(2.0 / 3));
  EXPECT_EQ(batch.metrics.at("rewards/f"), 3);
  EXPECT_EQ(batch.metrics.at("tokens/trained_total"), 20);
  EXPECT_EQ(batch.metrics.at("tokens/no_signal_total"), 20);
}

TEST_F(PipelineTest, AGroupWithNoScoreStillTakesItsPlace) {
  complete(tasks());
  score({.rewards = {NAN, NAN, NAN, NAN}});
  EXPECT_TRUE(pipeline_.take_batch(now_).value().groups.at(0).samples.empty());
  EXPECT_EQ(pipeline_.ledger().no_signal, 40);
}

TEST_F(PipelineTest, AGroupWhoseRewardsFailGivesItsPlaceToTheNextPrompt) {
  complete(tasks());
  pipeline_.fail_scoring(pipeline_.take_unscored(now_)->id, now_);
  complete(tasks());
  score();
  const Batch batch = pipeline_.take_batch(now_).value();
  EXPECT_EQ(batch.groups.at(0).prompt_id, 1);
  EXPECT_THAT(batch.failed_prompts, ElementsAre(0));
  EXPECT_EQ(batch.metrics.at("rollout/score_failed_total"), 1);
  EXPECT_EQ(batch.metrics.at("tokens/failed_total"), 40);
}

TEST_F(PipelineTest, AMaskedSampleCountsInTheMeanAndHasNoTokensToTrain) {
  options_.mask_truncated_completions = true;
  for (const Task& task : tasks()) {
    Outcome outcome = completed(10, 0);
    outcome.sample.truncated = task.key.index == 0;
    pipeline_.finish(task.key, outcome, now_);
  }
  score();
  const Batch batch = pipeline_.take_batch(now_).value();
  ASSERT_EQ(batch.groups.at(0).samples.size(), 4);
  EXPECT_TRUE(batch.groups[0].samples[0].tokens.empty());
  EXPECT_EQ(batch.groups[0].samples[0].advantage, 0);
  EXPECT_NEAR(batch.groups[0].samples[1].advantage, -1, 1e-7);
  EXPECT_EQ(batch.metrics.at("tokens/trained_total"), 30);
  EXPECT_EQ(batch.metrics.at("tokens/no_signal_total"), 10);
}

TEST_F(PipelineTest, RefusesBadScoresAndPrompts) {
  complete(tasks());
  const GroupId id = pipeline_.take_unscored(now_)->id;
  EXPECT_THAT([&] { pipeline_.score(id, {.rewards = {1}}, now_); },
              ThrowsMessage<BadInput>(HasSubstr("1 rewards for the 4")));
  EXPECT_THROW(pipeline_.score(id, {.rewards = {1, 0, 0, INFINITY}}, now_), BadInput);
  EXPECT_THROW(pipeline_.score(id, {.rewards = {1, 0, 0, 0}, .by_function = {{"f", {1}}}}, now_), BadInput);
  EXPECT_THROW(pipeline_.score(id + 1, {.rewards = {1, 0, 0, 0}}, now_), BadInput);
  EXPECT_THROW(pipeline_.add_prompt({1, {}}), BadInput);
  EXPECT_THAT([&] { pipeline_.add_prompt({1, {1}}); }, ThrowsMessage<Error>(HasSubstr("full")));
}

TEST_F(PipelineTest, StalenessCountsFromTheOldestToken) {
  const std::vector<Task> open = tasks();
  pipeline_.set_version(2);
  for (const Task& task : open) {
    Outcome outcome = completed(3, 2);
    outcome.sample.versions[0] = task.key.index == 0 ? 0 : 1;
    pipeline_.finish(task.key, outcome, now_);
  }
  score();
  const Batch batch = pipeline_.take_batch(now_).value();
  EXPECT_EQ(batch.metrics.at("sample/staleness_max"), 2);
  EXPECT_EQ(batch.metrics.at("sample/staleness_mean"), 1.25);
}

TEST_F(PipelineTest, TheTrainerWaitsForAStragglerThatIsTooCostlyToDrop) {
  const Task straggler = outlive(3);
  EXPECT_FALSE(step());
  complete({straggler});
  score();
  EXPECT_EQ(pipeline_.take_batch(now_).value().groups[0].prompt_id, straggler.prompt.id);
  EXPECT_EQ(pipeline_.ledger().stale, 0);
}

TEST_F(PipelineTest, ACheapStragglerIsCancelledWithAReason) {
  const Task straggler = outlive(200);
  const auto cancellations = pipeline_.take_cancellations();
  ASSERT_EQ(cancellations.size(), 1);
  EXPECT_THAT(cancellations[0].open_requests, ElementsAre(straggler.key));
  EXPECT_THAT(cancellations[0].reason, HasSubstr("max_staleness = 2"));
  complete({straggler});
  EXPECT_EQ(pipeline_.ledger().stale, 30);
  EXPECT_EQ(pipeline_.ledger().requests.cancelled, 1);
  expect_closed(pipeline_.ledger());
}

TEST_F(PipelineTest, AResumedLedgerCountsWhatWasOpenAsCancelledAndWhatWasPendingAsStale) {
  const std::vector<Task> open = tasks();
  complete({open[0]});
  pipeline_.finish(open[1].key, {.kind = Outcome::Kind::kTimedOut}, now_);
  pipeline_.finish(open[2].key, {.kind = Outcome::Kind::kFailed}, now_);
  Options resumed = options_;
  resumed.start_ledger = Ledger::of(pipeline_.ledger().record());
  const Ledger ledger = Pipeline(resumed).ledger();
  EXPECT_THAT(ledger.requests, ::testing::FieldsAre(4, 1, 1, 2, 0));
  EXPECT_EQ(ledger.stale, 10);
  expect_closed(ledger);
}

TEST_F(PipelineTest, ABusyServerCostsNoSampleItsRetries) {
  for (int attempt = 0; attempt <= 2 * options_.max_retries; ++attempt) {
    for (const Task& task : tasks()) pipeline_.finish(task.key, {.kind = Outcome::Kind::kBusy}, now_);
    now_ += options_.retry_delay;
  }
  complete(tasks());
  score();
  const Group group = pipeline_.take_batch(now_).value().groups.at(0);
  EXPECT_EQ(group.prompt_id, 0);
  EXPECT_EQ(group.samples.size(), 4);
}

TEST(PipelineSockets, CapAFixedLimitAndOneThatTunesItself) {
  for (const int setting : {5000, Options::kSelfTuning}) {
    const Options options{.groups_per_step = 64, .max_inflight_tasks = setting};
    Pipeline pipeline(options, 20);
    pipeline.observe(std::vector<ReplicaLoad>(8), {});
    for (std::int64_t id = 0; pipeline.prompts_wanted() > 0; ++id) pipeline.add_prompt({id, {1}});
    while (pipeline.next_task(0, {})) continue;
    EXPECT_EQ(pipeline.ledger().requests.open, 20);
    EXPECT_EQ(pipeline.limit().for_fleet(), 20);
  }
}

TEST_F(PipelineTest, ADroppedPromptGoesAgainAndItsLateScoreIsIgnored) {
  complete(tasks());
  const UnscoredGroup group = pipeline_.take_unscored(now_).value();
  pipeline_.set_version(3);
  pipeline_.score(group.id, {.rewards = {1, 0, 0, 0}}, now_);
  EXPECT_FALSE(pipeline_.take_batch(now_));
  EXPECT_EQ(pipeline_.ledger().stale, 40);
  EXPECT_EQ(tasks().at(0).prompt.id, group.prompt_id);
}

TEST_F(PipelineTest, AGroupThatFailsWholeGivesItsPlaceToTheNextPrompt) {
  for (int attempt = 0; attempt <= options_.max_retries; ++attempt) {
    const std::vector<Task> open = tasks();
    ASSERT_EQ(open.size(), 4);
    EXPECT_EQ(open[0].prompt.id, 0);
    for (const Task& task : open) pipeline_.finish(task.key, {.kind = Outcome::Kind::kFailed}, now_);
    if (attempt < options_.max_retries) {
      EXPECT_TRUE(tasks().empty()) << "retried without a delay";
    }
    now_ += Seconds(60);
  }
  EXPECT_EQ(tasks().at(0).prompt.id, 1);
}

TEST_F(PipelineTest, AStallNamesWhatIsMissing) {
  const auto check = [&] { pipeline_.check_stall(now_ + options_.stall_timeout); };
  EXPECT_NO_THROW(check());
  pipeline_.take_batch(now_);
  EXPECT_THAT(check, ThrowsMessage<Error>(HasSubstr("prompts")));
  const std::vector<Task> open = tasks();
  EXPECT_NO_THROW(check());
  complete(open);
  EXPECT_THAT(check, ThrowsMessage<Error>(HasSubstr("rewards")));
}

TEST(Watchdog, AnOutageTakesTimeAndMoreThanAGroup) {
  const Options options{.num_generations = 2, .server_timeout = Seconds(10)};
  const Outcome failed{.kind = Outcome::Kind::kFailed, .cause = "boom"};
  Watchdog watchdog(options);
  for (int second = 0; second < 100; ++second) watchdog.record({0, second % 2}, failed, Seconds(second));
  watchdog.record({1, 0}, {}, Seconds(100));
  for (int second = 100; second < 110; ++second) watchdog.record({second, 0}, failed, Seconds(second));
  EXPECT_THAT([&] { watchdog.record({0, 0}, failed, Seconds(110)); }, ThrowsMessage<Error>(HasSubstr("boom")));
}

TEST(Options, ErrorsNameTheSetting) {
  const auto refused = [](const Options& options, const char* name) {
    EXPECT_THAT([&] { options.validate(); }, ThrowsMessage<BadInput>(HasSubstr(name)));
  };
  refused({.num_generations = 0}, "num_generations");
  refused({.temperature = 0}, "temperature");
  refused({.max_staleness = -1}, "max_staleness");
  refused({.groups_per_step = 4, .queue_maxsize = 31}, "queue_maxsize");
  refused({.request_timeout = Seconds(NAN)}, "request_timeout");
}

}  // namespace
}  // namespace noria::rollout
