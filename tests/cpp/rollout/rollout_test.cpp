#include "noria/rollout/rollout.h"

#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "noria/base/error.h"
#include "support/fake_replica.h"
#include "support/wait.h"

namespace noria::rollout {
namespace {

using nlohmann::json;
using noria::testing::FakeReplica;
using noria::testing::kPatience;
using noria::testing::wait_until;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

const std::string kCompletions = "/v1/completions";

class RolloutTest : public ::testing::Test {
 protected:
  ~RolloutTest() override {
    if (rollout_) rollout_->stop();
  }

  // Plays the Python side on a thread of its own: the rewards of a group are 0, 1, 2 and so on.
  void start() {
    rollout_.emplace(options_);
    front_ = std::async(std::launch::async, [this] {
      for (std::int64_t id = 0;;) {
        for (auto wanted = rollout_->prompts_wanted(); wanted > 0; --wanted) rollout_->add_prompt({id++, {1, 2}});
        const auto group = rollout_->take_unscored(Seconds(0.005));
        if (!group && rollout_->stopped()) return rollout_->add_prompt({});
        if (!group) continue;
        std::vector<double> rewards(group->completions.size());
        std::iota(rewards.begin(), rewards.end(), 0);
        rollout_->score(group->id, {.rewards = rewards});
      }
    });
  }

  std::vector<Tokens> generate(std::vector<Tokens> prompts, Version version,
                               const std::function<void()>& heartbeat = {}) {
    std::vector<Ask> asks(prompts.size());
    std::ranges::transform(prompts, asks.begin(), [](const Tokens& prompt) { return Ask{prompt, 5}; });
    std::ranges::transform(rollout_->generate(asks, version, 0, heartbeat), prompts.begin(), &Answer::tokens);
    return prompts;
  }

  Batch batch() { return rollout_->next_batch(kPatience).value(); }

  template <class Kind = Error, class Matcher>
  void expect_failure(const Matcher& message) {
    EXPECT_THAT([&] { batch(); }, ThrowsMessage<Kind>(message));
    EXPECT_THAT([&] { rollout_->take_unscored(kPatience); }, ThrowsMessage<Kind>(message));
  }

  void answer_all(int status, const std::string& message) {
    replica_.inject([=](const net::Request&, const net::Responder& responder) {
      responder.send(net::error_response(status, message));
      return true;
    });
  }

  FakeReplica replica_;
  Options options_{.url = replica_.url(), .max_steps = 4, .retry_delay = Seconds(0.001)};
  std::optional<Rollout> rollout_;
  std::future<void> front_;
};

TEST_F(RolloutTest, OnPolicyBatchesComeFromTheTrainersVersionAndStopAtMaxSteps) {
  options_.max_staleness = 0;
  options_.weight_sync_steps = 2;
  options_.max_steps = 6;
  start();
  for (int step = 0; step < 6; ++step) {
    const Batch taken = batch();
    ASSERT_EQ(taken.groups.at(0).samples.size(), 8);
    for (const Sample& sample : taken.groups[0].samples) EXPECT_THAT(sample.tokens, ElementsAre(7, 7, step / 2));
    if (step % 2 == 0) continue;
    rollout_->set_version(step / 2 + 1);
    replica_.serve("adapter" + std::to_string(step), step / 2 + 1);
  }
  EXPECT_FALSE(rollout_->next_batch());
  EXPECT_EQ(replica_.received(kCompletions).size(), 6 * 8);
  EXPECT_EQ(rollout_->ledger().trained, 6 * 8 * 3);
}

TEST_F(RolloutTest, CarriesTheRoutesOfTheReplicasThatGiveThem) {
  options_.route_width = 1;
  replica_.inject([count = 0](const net::Request& request, const net::Responder& responder) mutable {
    const json body = json::parse(request.body);
    json reply = FakeReplica::completion(body["prompt"], 0);
    // 1, 2, 3 and 300, for the prompt's two tokens and the first two of the answer.
    if (body.value("routes_from", -1) == 0 && count++ % 2 == 0) reply["choices"][0]["routes"] = "AQACAAMALAE=";
    responder.send(net::json_response(reply.dump()));
    return true;
  });
  options_.max_steps = 1;
  options_.max_staleness = 0;
  start();
  const std::vector<std::int16_t> expected{1, 2, 3, 300};
  const std::vector<Sample> samples = batch().groups.at(0).samples;
  EXPECT_EQ(samples.size(), 8);
  EXPECT_EQ(std::ranges::count(samples, expected, [](const Sample& sample) { return sample.routes.experts; }), 4);
}

TEST_F(RolloutTest, GoesOnWhenOneSampleFailsOneStallsAndOneIsAborted) {
  options_.max_inflight_tasks = 8;
  options_.max_retries = 1;
  options_.request_timeout = Seconds(1);
  replica_.inject(
      [this, seeds = std::vector<json>()](const net::Request& request, const net::Responder& responder) mutable {
        const json body = json::parse(request.body);
        // A retry may overtake another sample's first request.
        if (seeds.size() < 3 && std::ranges::count(seeds, body["seed"]) == 0) seeds.push_back(body["seed"]);
        const auto fault = std::ranges::find(seeds, body["seed"]) - seeds.begin();
        if (fault == 0) responder.send(net::error_response(500, "engine fault"));
        if (fault == 1) replica_.hold(responder);
        if (fault == 2) {
          json aborted = FakeReplica::completion(body["prompt"], 0);
          aborted["choices"][0]["finish_reason"] = "abort";
          responder.send(net::json_response(aborted.dump()));
        }
        return fault < 3;
      });
  start();
  const Batch first = batch();
  EXPECT_EQ(first.groups.at(0).samples.size(), 5);
  EXPECT_EQ(first.metrics.at("rollout/vllm_retry_total"), 3);
  EXPECT_EQ(first.metrics.at("sample/dropped_failed_total"), 3);
  EXPECT_EQ(first.metrics.at("tokens/failed_total"), 2 * 3);
  wait_until([&] { return replica_.cancelled() == 2; });
  EXPECT_EQ(batch().groups.at(0).samples.size(), 8);
}

TEST_F(RolloutTest, CancelsRequestsThatOutliveTheirVersion) {
  replica_.hold_all();
  start();
  wait_until([&] { return replica_.held().size() == 8; });
  replica_.inject({});
  rollout_->set_version(options_.max_staleness + 3);
  replica_.serve("later", options_.max_staleness + 3);
  wait_until([&] { return replica_.cancelled() == 8; });
  const Batch taken = batch();
  EXPECT_EQ(taken.groups.at(0).prompt_id, 0);
  EXPECT_EQ(taken.metrics.at("sample/staleness_max"), 0);
}

TEST_F(RolloutTest, RidesOutARestartOfTheServer) {
  replica_.hold_all();
  options_.max_retries = 1000;
  start();
  wait_until([&] { return replica_.held().size() == 8; });
  replica_.kill();
  replica_.inject({});
  replica_.start();
  EXPECT_EQ(batch().groups.at(0).samples.size(), 8);
}

TEST_F(RolloutTest, ADeadServerIsNamed) {
  options_.server_timeout = Seconds(0.3);
  replica_.kill();
  start();
  expect_failure(AllOf(HasSubstr(replica_.url()), HasSubstr("refused")));
}

TEST_F(RolloutTest, AServerThatOnlyFailsIsQuoted) {
  options_.server_timeout = Seconds(0.3);
  answer_all(500, "out of memory");
  start();
  expect_failure(AllOf(HasSubstr("no request"), HasSubstr("out of memory")));
}

TEST_F(RolloutTest, AVersionThatNeverComesIsNamed) {
  options_.server_timeout = Seconds(0.3);
  options_.start_version = 9;
  start();
  expect_failure(AllOf(HasSubstr("version 9"), HasSubstr("newest version is 0")));
}

TEST_F(RolloutTest, ABadRequestIsFatalWithTheServersMessage) {
  answer_all(400, "maximum context length is 16 tokens");
  start();
  expect_failure<BadInput>(HasSubstr("maximum context length is 16 tokens"));
}

TEST_F(RolloutTest, StopWakesEveryWaiterAndCancelsEveryRequest) {
  options_.max_inflight_tasks = 3;
  replica_.hold_all();
  start();
  auto trainer = std::async(std::launch::async, [&] { return rollout_->next_batch(); });
  auto evaluator =
      std::async(std::launch::async, [&] { EXPECT_THROW(generate(std::vector<Tokens>(9, {1}), 0), Error); });
  wait_until([&] { return replica_.held().size() == 6; });
  rollout_->stop();
  EXPECT_FALSE(trainer.get());
  evaluator.get();
  front_.get();
  wait_until([&] { return replica_.cancelled() == 6; });
  EXPECT_EQ(replica_.held().size(), 6);
}

TEST_F(RolloutTest, TheFirstFailureReachesEveryCaller) {
  replica_.hold_all();
  start();
  auto trainer = std::async(std::launch::async, [&] { expect_failure(HasSubstr("the reward raised")); });
  wait_until([&] { return !replica_.held().empty(); });
  rollout_->fail("the reward raised");
  rollout_->fail("another");
  rollout_->stop();
  trainer.get();
}

TEST_F(RolloutTest, GenerateWaitsForExactlyItsVersionOutsideTheLedger) {
  rollout_.emplace(options_);
  const auto publish = [&] { replica_.serve("two", 2), replica_.serve("three", 3); };
  EXPECT_THAT(generate({{1}, {2}, {3}}, 2, publish), AllOf(::testing::SizeIs(3), Each(ElementsAre(7, 7, 2))));
  EXPECT_EQ(rollout_->ledger().generated, 0);
  EXPECT_TRUE(generate({}, 2).empty());
  EXPECT_THROW(generate({}, 1), NotFound);
  EXPECT_THAT([&] { generate({{1}}, 1); }, ThrowsMessage<NotFound>(HasSubstr("version 1, which is not served")));
}

TEST_F(RolloutTest, GenerateKeepsThePromptsOrder) {
  rollout_.emplace(options_);
  replica_.inject([this](const net::Request&, const net::Responder& responder) {
    replica_.hold(responder);
    const auto requests = replica_.received(kCompletions);
    for (std::size_t i = requests.size() == 3 ? 3 : 0; i-- > 0;) {
      const json prompt = json::parse(requests[i].body)["prompt"];
      json reply = FakeReplica::completion(prompt, 0);
      reply["choices"][0]["token_ids"][0] = prompt[0];
      replica_.held()[i].send(net::json_response(reply.dump()));
    }
    return true;
  });
  EXPECT_EQ(generate({{1}, {2}, {3}}, 0), (std::vector<Tokens>{{1, 7, 0}, {2, 7, 0}, {3, 7, 0}}));
}

TEST_F(RolloutTest, GenerateThrowsRatherThanOmitAPromptAndTheRolloutLivesOn) {
  rollout_.emplace(options_);
  answer_all(500, "engine fault");
  EXPECT_THAT([&] { generate({{1}}, 0); }, ThrowsMessage<Error>(HasSubstr("engine fault")));
  EXPECT_FALSE(rollout_->stopped());
}

TEST_F(RolloutTest, AHeartbeatThatThrowsCancelsTheEvaluation) {
  rollout_.emplace(options_);
  replica_.hold_all();
  const auto interrupt = [&] {
    if (!replica_.held().empty()) throw std::logic_error("interrupted");
  };
  EXPECT_THROW(generate({{1}}, 0, interrupt), std::logic_error);
  wait_until([&] { return replica_.cancelled() == 1; });
}

}  // namespace
}  // namespace noria::rollout
