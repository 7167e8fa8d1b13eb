#include "noria/router/balancer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "noria/base/error.h"

namespace noria::router {
namespace {

const std::vector<std::size_t> kBoth{0, 1};

RoutingKey key(std::string prompt, std::string model = "m") {
  return {.model = std::move(model), .prompt = std::move(prompt)};
}

TEST(Balancer, GroupsThatArriveAtOnceStayWholeAndSpreadEvenly) {
  std::mt19937 random(1);
  for (const std::size_t replicas : {2, 3, 16}) {
    for (const std::size_t template_bytes : {0, 3, 1024, 1030}) {
      Balancer balancer(replicas, 8, 1000);
      std::vector<std::size_t> all(replicas);
      std::iota(all.begin(), all.end(), 0);
      std::vector<char> requests;
      for (char group = 0; group < 48; ++group) requests.insert(requests.end(), 8, group);
      std::ranges::shuffle(requests, random);

      std::map<char, std::set<std::size_t>> homes;
      for (const char group : requests)
        homes[group].insert(balancer.acquire(key(std::string(template_bytes, 't') + group), all).replica);
      for (const auto& [group, home] : homes) EXPECT_EQ(home.size(), 1);
      EXPECT_EQ(balancer.counts().affinity, 48 * 7);
      for (const auto& load : balancer.loads()) EXPECT_EQ(load.inflight, 384 / replicas);
    }
  }
}

TEST(Balancer, ASlowReplicaGetsLessWorkAndGroupsStayWhole) {
  std::mt19937 random(2);
  std::lognormal_distribution<double> length(0, 1);
  Balancer balancer(2, 8, 1000);
  std::multimap<double, Balancer::Ticket> endings;
  double now = 0;
  for (int request = 0; request < 16'000; ++request) {
    if (endings.size() == 128) {
      const auto first = endings.extract(endings.begin());
      now = first.key();
      balancer.release(first.mapped());
    }
    const auto ticket = balancer.acquire(key("template " + std::to_string(request / 8) + "?"), kBoth);
    endings.emplace(now + length(random) * (ticket.replica == 0 ? 1 : 3), ticket);
  }
  EXPECT_EQ(balancer.counts().affinity, 14'000);
  EXPECT_NEAR(static_cast<double>(balancer.loads()[0].routed) / balancer.loads()[1].routed, 3, 0.5);
}

TEST(Balancer, NothingIsExpectedOnceEveryRequestHasEnded) {
  Balancer balancer(2, 8, 1);
  std::vector<Balancer::Ticket> tickets;
  for (const char* prompt : {"a", "a", "b", "bc", "", "a"}) tickets.push_back(balancer.acquire(key(prompt), kBoth));
  for (const auto& ticket : tickets) balancer.release(ticket);
  for (const auto& load : balancer.loads()) EXPECT_EQ(load.inflight + load.expected, 0);
}

TEST(Balancer, OnePromptRepeatedSpills) {
  Balancer balancer(2, 8, 1000);
  for (int i = 0; i < 480; ++i) balancer.acquire(key("same"), kBoth);
  EXPECT_NEAR(balancer.loads()[0].inflight, 240, 8);
  EXPECT_GT(balancer.counts().spilled, 0);
}

TEST(Balancer, ANextTurnFollowsItsLongestEarlierPrompt) {
  Balancer balancer(2, 8, 1000);
  const std::string first(300, 'a');
  const std::size_t home = balancer.acquire(key(first), kBoth).replica;
  EXPECT_EQ(balancer.acquire(key(first + "second"), kBoth).replica, home);
  const std::vector<std::size_t> only_other{1 - home};
  balancer.acquire(key(first + "second"), only_other);
  balancer.acquire(key(first + "second"), only_other);
  balancer.acquire(key(first + "second"), only_other);
  EXPECT_EQ(balancer.acquire(key(first + "second third"), kBoth).replica, 1 - home);
}

// Whether the second prompt follows the first, which has been answered.
bool follows(const std::string& first, const std::string& second, const std::vector<std::string>& before = {}) {
  Balancer balancer(2, 8, 1000);
  const Balancer::Ticket ticket = balancer.acquire(key(first), kBoth);
  for (const std::string& other : before) balancer.acquire(key(other), kBoth);
  balancer.release(ticket);
  const std::size_t hits = balancer.counts().affinity;
  return balancer.acquire(key(second), kBoth).replica == ticket.replica && balancer.counts().affinity > hits;
}

TEST(Balancer, ATurnThatWasRenderedAnewFollowsButAnotherQuestionDoesNot) {
  for (std::size_t length = 40; length < 400; ++length) {
    const std::string system(length, 's');
    const std::string cue = "<assistant><think>";
    const auto ask = [&](std::string_view question) { return std::string(system).append(question).append(cue); };
    const std::string first = ask("2+2?");
    const std::string answered = system + "2+2?<assistant>It is four.<user>Are you sure?";
    const std::string other = ask("3+3?");
    EXPECT_TRUE(follows(first, answered + cue, {other})) << length;
    EXPECT_TRUE(follows(first, answered + "<tool>")) << length;
    EXPECT_FALSE(follows(first, other)) << length;
    EXPECT_FALSE(follows(first, ask("What is the capital of France?"), {other})) << length;
    EXPECT_FALSE(follows(system + std::string(100, 'a'), system + std::string(200, 'b'))) << length;
  }
}

TEST(Balancer, AffinityIsKeyedByModelAndVersion) {
  Balancer balancer(2, 8, 1000);
  balancer.acquire(key("p", "a"), kBoth);
  balancer.acquire(key("p", "b"), kBoth);
  balancer.acquire({.model = "a", .min_version = 1, .prompt = "p"}, kBoth);
  balancer.acquire({.model = "a", .cache_salt = "v2", .prompt = "p"}, kBoth);
  EXPECT_EQ(balancer.counts().unmatched, 4);
}

TEST(Balancer, ForgetsTheLeastRecentlyUsedPrompt) {
  Balancer balancer(2, 8, 2);
  for (const char* prompt : {"a", "bb", "a", "ccc", "a", "bb"}) balancer.acquire(key(prompt), kBoth);
  EXPECT_EQ(balancer.counts().affinity, 2);
  EXPECT_EQ(balancer.tracked_prompts(), 2);
}

TEST(RoutingKey, ALongerConversationExtendsAShorterOne) {
  const auto prompt = [](const char* body) { return parse_routing_key(body).prompt; };
  EXPECT_TRUE(prompt(R"({"prompt": [1, 2, 3]})").starts_with(prompt(R"({"prompt":[1,2]})")));
  EXPECT_FALSE(prompt(R"({"prompt": [1, 23]})").starts_with(prompt(R"({"prompt": [1, 2]})")));
  const std::string one_turn = prompt(R"({"messages": [{"content": "Q1"}]})");
  EXPECT_TRUE(prompt(R"({"messages": [{"content": "Q1"}, {"content": "A"}]})").starts_with(one_turn));
  EXPECT_FALSE(prompt(R"({"messages": [{"content": "Q10"}]})").starts_with(one_turn));
}

TEST(RoutingKey, FindsThePromptsIdsWhereverTheyAre) {
  for (const char* body : {R"({"prompt": [1, 22], "model": "m"})", R"({"model":"m","prompt":[[1,22]]})",
                           R"({"extra": {"prompt": [9]}, "model": "m", "prompt": [1, 22]})",
                           R"({"user": "\"prompt\": [9]", "model": "m", "token_ids": [ 1,22 ]})",
                           R"({"stop": ["prompt"], "model": "m", "pro\u006dpt": [1, 22]})"}) {
    const RoutingKey parsed = parse_routing_key(body);
    EXPECT_EQ(parsed.prompt, "1,22,") << body;
    EXPECT_EQ(parsed.model, "m") << body;
  }
}

TEST(RoutingKey, RefusesWhatItCannotRoute) {
  for (const char* body : {"", "[]", "{", R"({"model": 1})", R"({"min_version": "1"})", R"({"min_version": -1})"}) {
    EXPECT_THROW(parse_routing_key(body), BadInput) << body;
  }
  EXPECT_THROW(parse_routing_key("{\"prompt\":" + std::string(100, '[') + std::string(100, ']') + "}"), BadInput);
  EXPECT_EQ(parse_routing_key(R"({"model": null})").model, "");
}

}  // namespace
}  // namespace noria::router
