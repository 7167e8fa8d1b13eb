#include <gmock/gmock.h>

#include "noria/rollout/pipeline.h"

namespace noria::rollout {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::SizeIs;

class Episodes : public ::testing::Test {
 protected:
  Episodes() {
    pipeline.add_prompt({7, {}});
    EXPECT_FALSE(pipeline.next_task(0, now));
    EXPECT_THAT(pipeline.take_turns(), AllOf(SizeIs(3), Each(Field(&Turn::kind, Turn::Kind::kBegin))));
  }

  // Returns what the model was asked.
  Task play(int index, Tokens inserted, const Tokens& sampled, Outcome::Kind kind = Outcome::Kind::kComplete) {
    pipeline.continue_episode({0, index}, std::move(inserted));
    Task task = pipeline.next_task(0, now).value();
    const Sample sample{sampled, std::vector<float>(sampled.size()), std::vector<Version>(sampled.size())};
    pipeline.finish(task.key, {.kind = kind, .sample = sample}, now += Seconds(1));
    return task;
  }

  Options options{.num_generations = 3, .episodes = true, .max_steps = 9, .max_staleness = 0, .max_retries = 0};
  Pipeline pipeline{options};
  Seconds now{};
};

TEST_F(Episodes, EachTurnExtendsTheLastAndOnlySampledTokensCount) {
  const Task first = play(2, {1, 2}, {10, 11});
  EXPECT_THAT(pipeline.take_turns(), ElementsAre(Field(&Turn::tokens, Tokens{10, 11})));
  const Task second = play(2, {3}, {12});
  EXPECT_EQ(first.prompt.tokens, (Tokens{1, 2}));
  EXPECT_EQ(second.prompt.tokens, (Tokens{1, 2, 10, 11, 3}));
  EXPECT_NE(first.turn, second.turn);

  // One loses its environment, and one its request, each after a turn that went well.
  play(0, {1}, {20, 21});
  pipeline.end_episode({0, 0}, "it hung", now);
  play(1, {1}, {30});
  play(1, {4}, {31}, Outcome::Kind::kFailed);
  EXPECT_EQ(pipeline.take_turns().back().kind, Turn::Kind::kAbandoned);
  EXPECT_FALSE(pipeline.take_unscored(now));
  pipeline.end_episode({0, 2}, std::nullopt, now);

  const UnscoredGroup group = pipeline.take_unscored(now).value();
  EXPECT_THAT(group.indices, ElementsAre(2));
  EXPECT_THAT(group.completions, ElementsAre(Tokens{10, 11, 12}));
  pipeline.score(group.id, {.rewards = {1}, .metrics = {{"rollout/turns_mean", 2}}}, now);
  const Batch batch = pipeline.take_batch(now).value();
  EXPECT_THAT(batch.groups.at(0).samples.at(0).insertions,
              ElementsAre(Field(&Insertion::before, 0), Field(&Insertion::before, 2)));
  EXPECT_EQ(batch.metrics.at("rollout/turns_mean"), 2);
  EXPECT_EQ(pipeline.ledger().generated, 7);
  EXPECT_EQ(pipeline.ledger().failed, 4);
  EXPECT_EQ(pipeline.ledger().no_signal, 3);
}

TEST_F(Episodes, EachTurnBringsItsCandidatesAndTheRoutesThatAreStillUnknown) {
  options.top_k = 2;
  options.route_width = 1;
  const auto turn = [&](Tokens inserted, Token token, Routes routes) {
    pipeline.continue_episode({0, 0}, std::move(inserted));
    const Task task = pipeline.next_task(0, now).value();
    EXPECT_TRUE(task.needs_candidates);
    const Sample sample{
        .tokens = {token}, .logprobs = {0}, .versions = {0}, .candidates = {{0, token}}, .routes = std::move(routes)};
    pipeline.finish(task.key, {.sample = sample}, now);
    return task.routes_from;
  };
  EXPECT_EQ(turn({1, 2}, 10, {1, {5, 6}}), 0);
  EXPECT_EQ(turn({3}, 11, {}), 2);
  EXPECT_EQ(turn({4}, 12, {1, {7, 8, 9, 5}}), 2);
  EXPECT_EQ(turn({5}, 13, {}), 6);
  for (int index = 0; index < 3; ++index) pipeline.end_episode({0, index}, std::nullopt, now);
  pipeline.score(pipeline.take_unscored(now).value().id, {.rewards = {1}}, now);
  const Sample sample = pipeline.take_batch(now).value().groups.at(0).samples.at(0);
  EXPECT_THAT(sample.candidates, ElementsAre(Tokens{0, 10}, Tokens{0, 11}, Tokens{0, 12}, Tokens{0, 13}));
  EXPECT_THAT(sample.routes.experts, ElementsAre(5, 6, 7, 8, 9, 5));
  EXPECT_EQ(sample.routes.width, 1);
}

TEST_F(Episodes, AStaleGroupIsAbandonedAndItsPlayersAreIgnored) {
  play(0, {1}, {10, 11});
  pipeline.take_turns();
  pipeline.set_version(5);
  EXPECT_THAT(pipeline.take_turns(), AllOf(SizeIs(3), Each(Field(&Turn::kind, Turn::Kind::kAbandoned))));
  pipeline.continue_episode({0, 0}, {2});
  pipeline.end_episode({0, 1}, std::nullopt, now);
  EXPECT_FALSE(pipeline.next_task(5, now));
  EXPECT_EQ(pipeline.ledger().stale, 2);
  EXPECT_THAT(pipeline.take_turns(), AllOf(SizeIs(3), Each(Field(&Turn::prompt_id, 7))));
}

}  // namespace
}  // namespace noria::rollout
