#include <gmock/gmock.h>

#include "noria/rollout/pipeline.h"

namespace noria::rollout {
namespace {

using ::testing::_;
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
  Task ask(int index, Ask asked) {
    pipeline.continue_episode({0, index, calls++}, std::move(asked));
    return pipeline.next_task(0, now).value();
  }
  void answer(const Task& task, const Tokens& sampled, Outcome::Kind kind = Outcome::Kind::kComplete) {
    const Sample sample{sampled, std::vector<float>(sampled.size()), std::vector<Version>(sampled.size())};
    pipeline.finish(task.key, {.kind = kind, .sample = sample}, now += Seconds(1));
  }
  Task play(int index, Tokens context, const Tokens& sampled, Outcome::Kind kind = Outcome::Kind::kComplete) {
    Task task = ask(index, {std::move(context), 4});
    answer(task, sampled, kind);
    return task;
  }

  Options options{.num_generations = 3, .episodes = true, .max_steps = 9, .max_staleness = 0, .max_retries = 0};
  Pipeline pipeline{options};
  Seconds now{};
  int calls = 0;
};

TEST_F(Episodes, EachTurnExtendsTheLastAndOnlySampledTokensCount) {
  const Task first = play(2, {1, 2}, {10, 11});
  EXPECT_THAT(pipeline.take_turns(), ElementsAre(Field(&Turn::answer, Field(&Answer::tokens, Tokens{10, 11}))));
  const Task second = play(2, {1, 2, 10, 11, 3}, {12});
  EXPECT_EQ(first.prompt.tokens, (Tokens{1, 2}));
  EXPECT_EQ(second.prompt.tokens, (Tokens{1, 2, 10, 11, 3}));
  EXPECT_NE(first.turn, second.turn);

  // One loses its environment, and one its request, each after a turn that went well.
  play(0, {1}, {20, 21});
  pipeline.end_episode({0, 0}, "it hung", now);
  play(1, {1}, {30});
  play(1, {1, 30, 4}, {31}, Outcome::Kind::kFailed);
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
  const auto turn = [&](Tokens context, Token token, Routes routes) {
    const Task task = ask(0, {std::move(context), 4});
    EXPECT_TRUE(task.needs_candidates);
    const Sample sample{
        .tokens = {token}, .logprobs = {0}, .versions = {0}, .candidates = {{0, token}}, .routes = std::move(routes)};
    pipeline.finish(task.key, {.sample = sample}, now);
    return task.routes_from;
  };
  EXPECT_EQ(turn({1, 2}, 10, {1, {5, 6}}), 0);
  EXPECT_EQ(turn({1, 2, 10, 3}, 11, {}), 2);
  EXPECT_EQ(turn({1, 2, 10, 3, 11, 4}, 12, {1, {7, 8, 9, 5}}), 2);
  EXPECT_EQ(turn({1, 2, 10, 3, 11, 4, 12, 5}, 13, {}), 6);
  for (int index = 0; index < 3; ++index) pipeline.end_episode({0, index}, std::nullopt, now);
  pipeline.score(pipeline.take_unscored(now).value().id, {.rewards = {1}}, now);
  const Sample sample = pipeline.take_batch(now).value().groups.at(0).samples.at(0);
  EXPECT_THAT(sample.candidates, ElementsAre(Tokens{0, 10}, Tokens{0, 11}, Tokens{0, 12}, Tokens{0, 13}));
  EXPECT_THAT(sample.routes.experts, ElementsAre(5, 6, 7, 8, 9, 5));
  EXPECT_EQ(sample.routes.width, 1);
}

TEST_F(Episodes, CallsRunSideBySideAndOneThatDoesNotGoOnStartsABranch) {
  const Task slow = ask(0, {{1, 2, 3}, 2, {"stop"}, {9}}), quick = ask(0, {{1, 2, 4}, 4}), unread = ask(0, {{5}, 4});
  EXPECT_EQ(slow.max_tokens, 2);
  EXPECT_THAT(completion_request(slow, {}, options).body,
              AllOf(::testing::HasSubstr(R"("stop":["stop"])"), ::testing::HasSubstr(R"("stop_token_ids":[9])")));
  answer(quick, {10});
  answer(slow, {11, 12});
  EXPECT_THAT(pipeline.take_turns(), ElementsAre(Field(&Turn::call, 1), Field(&Turn::call, 0)));
  play(0, {1, 2, 3, 11, 12, 6}, {13});
  for (int index = 0; index < 3; ++index) pipeline.end_episode({0, index}, std::nullopt, now);
  EXPECT_THAT(pipeline.take_cancellations().at(0).open_requests, ElementsAre(unread.key));
  answer(unread, {14});

  pipeline.score(pipeline.take_unscored(now).value().id, {.rewards = {1}}, now);
  const Sample sample = pipeline.take_batch(now).value().groups.at(0).samples.at(0);
  EXPECT_EQ(sample.tokens, (Tokens{10, 11, 12, 13}));
  using ::testing::FieldsAre;
  EXPECT_THAT(sample.insertions, ElementsAre(FieldsAre(0, Tokens{1, 2, 4}, 0, _), FieldsAre(1, Tokens{3}, 2, _),
                                             FieldsAre(3, Tokens{6}, 0, _)));
  EXPECT_EQ(pipeline.ledger().generated, 4);
  EXPECT_THAT(pipeline.ledger().requests, FieldsAre(4, 3, 0, 1, 0));
}

TEST_F(Episodes, ABranchKeepsItsRoutesThoughAnotherCallOvertakesIt) {
  options.route_width = 1;
  const auto finish = [&](const Task& task, Routes routes) {
    const Sample sample{.tokens = {9}, .logprobs = {0}, .versions = {0}, .routes = std::move(routes)};
    pipeline.finish(task.key, {.sample = sample}, now);
  };
  finish(ask(0, {{1, 2, 3}, 4}), {1, {11, 12, 13}});
  const Task retry = ask(0, {{1, 2, 3}, 4}), aside = ask(0, {{1, 4}, 4});
  EXPECT_EQ(std::pair(retry.routes_from, aside.routes_from), std::pair(2L, 1L));
  finish(aside, {1, {14}});
  finish(retry, {1, {23}});
  for (int index = 0; index < 3; ++index) pipeline.end_episode({0, index}, std::nullopt, now);
  pipeline.score(pipeline.take_unscored(now).value().id, {.rewards = {1}}, now);
  const Sample sample = pipeline.take_batch(now).value().groups.at(0).samples.at(0);
  EXPECT_THAT(sample.insertions.at(1).dropped_routes, ElementsAre(12, 13));
  EXPECT_THAT(sample.insertions.at(2).dropped_routes, ElementsAre(14));
  EXPECT_THAT(sample.routes.experts, ElementsAre(11, 12, 23));
}

TEST_F(Episodes, ACallThatFailsTakesTheEpisodesOtherCallsWithIt) {
  const Task failing = ask(0, {{1}, 4}), other = ask(0, {{2}, 4});
  answer(failing, {}, Outcome::Kind::kFailed);
  EXPECT_THAT(pipeline.take_cancellations().at(0).open_requests, ElementsAre(other.key));
  EXPECT_THAT(pipeline.ledger().requests, ::testing::FieldsAre(2, 0, 1, 1, 0));
}

TEST_F(Episodes, AStaleGroupIsAbandonedAndItsPlayersAreIgnored) {
  play(0, {1}, {10, 11});
  pipeline.take_turns();
  pipeline.set_version(5);
  EXPECT_THAT(pipeline.take_turns(), AllOf(SizeIs(3), Each(Field(&Turn::kind, Turn::Kind::kAbandoned))));
  pipeline.continue_episode({0, 0, 1}, {{2}});
  pipeline.end_episode({0, 1}, std::nullopt, now);
  EXPECT_FALSE(pipeline.next_task(5, now));
  EXPECT_EQ(pipeline.ledger().stale, 2);
  EXPECT_THAT(pipeline.take_turns(), AllOf(SizeIs(3), Each(Field(&Turn::prompt_id, 7))));
}

}  // namespace
}  // namespace noria::rollout
