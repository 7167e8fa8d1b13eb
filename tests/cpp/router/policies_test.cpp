// The router's policies on seeded simulated time, and its rules of access.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <random>
#include <set>

#include "noria/router/access.h"
#include "noria/router/balancer.h"
#include "noria/router/breaker.h"
#include "noria/router/intent.h"

namespace noria::router {
namespace {

constexpr int kGroup = 8;

struct Workload {
  std::size_t replicas;
  std::size_t inflight;
  unsigned seed;
  int turns = 1;
  double slowdown = 1;  // Of replica 0.
};

struct Outcome {
  double hit_rate;       // Of first turns: the replica had the prompt already.
  double return_rate;    // Of later turns: the replica had served the turn before.
  double busiest_count;  // Requests, over the mean.
  double busiest_load;   // Open requests summed over time, over the mean.
  std::vector<double> served;
};

double over_mean(const std::vector<double>& values) {
  return std::ranges::max(values) * values.size() / std::reduce(values.begin(), values.end());
}

// A client that starts a sample whenever one ends, as TRL's does. Lengths vary between prompts and within a group.
// The outcome is counted here, not by the balancer.
Outcome simulate(const Workload& work) {
  struct Open {
    double ends;
    Balancer::Ticket ticket;
    std::string history;
    int turn;
    bool operator<(const Open& other) const { return ends > other.ends; }
  };
  std::mt19937 random(work.seed);
  std::lognormal_distribution<double> spread(0, 0.5);
  Balancer balancer(work.replicas, kGroup, 100'000);
  std::vector<std::size_t> all(work.replicas);
  std::iota(all.begin(), all.end(), 0);
  std::priority_queue<Open> open;
  std::vector<double> served(work.replicas);
  std::vector<double> load(work.replicas);
  double now = 0;
  const auto send = [&](const std::string& history, int turn, double length) {
    const Balancer::Ticket ticket = balancer.acquire({.prompt = history + "<assistant><think>"}, all);
    const double time = length * spread(random) * (ticket.replica == 0 ? work.slowdown : 1);
    served[ticket.replica] += 1;
    load[ticket.replica] += time;
    open.push({now + time, ticket, history, turn});
    return ticket.replica;
  };
  double later_turns = 0;
  double returns = 0;
  const auto wait_for_fewer_than = [&](std::size_t limit) {
    while (open.size() >= limit) {
      const Open done = open.top();
      open.pop();
      now = done.ends;
      balancer.release(done.ticket);
      if (done.turn == work.turns) continue;
      const std::string more = "<assistant>answer " + std::to_string(random()) + "<tool>result";
      later_turns += 1;
      returns += send(done.history + more, done.turn + 1, 1) == done.ticket.replica ? 1 : 0;
    }
  };

  const int groups = work.turns == 1 ? 1600 : 400;
  double hits = 0;
  for (int group = 0; group < groups; ++group) {
    const std::string prompt = std::string(250, 's') + std::to_string(random()) + std::string(random() % 300, 'q');
    const double length = spread(random);
    std::set<std::size_t> homes;
    for (int sample = 0; sample < kGroup; ++sample) {
      wait_for_fewer_than(work.inflight);
      hits += homes.insert(send(prompt, 1, length)).second ? 0 : 1;
    }
  }
  wait_for_fewer_than(1);
  return {hits / (groups * kGroup), returns / std::max(later_turns, 1.0), over_mean(served), over_mean(load), served};
}

void for_each_fleet(int turns, const std::function<void(const Outcome&)>& check) {
  for (const std::size_t replicas : {2, 3, 16}) {
    for (const std::size_t inflight : {128, 256, 384}) {
      const auto seed = static_cast<unsigned>(replicas * inflight);
      SCOPED_TRACE(testing::Message() << replicas << " replicas, " << inflight << " in flight, seed " << seed);
      check(simulate({replicas, inflight, seed, turns}));
    }
  }
}

TEST(Simulation, GroupsFindTheirPromptAndNoReplicaIsMuchBusierThanTheMean) {
  for_each_fleet(1, [](const Outcome& outcome) {
    EXPECT_GE(outcome.hit_rate, 0.87);
    EXPECT_LE(outcome.busiest_count, 1.1);
    EXPECT_LE(outcome.busiest_load, 1.1);
  });
}

TEST(Simulation, ConversationsReturnToTheirReplica) {
  for_each_fleet(4, [](const Outcome& outcome) {
    EXPECT_GE(outcome.hit_rate, 0.87);
    EXPECT_GE(outcome.return_rate, 0.99);
    EXPECT_LE(outcome.busiest_load, 1.15);
  });
}

TEST(Simulation, ASlowReplicaGetsWorkToMatch) {
  for (const std::size_t replicas : {2, 3, 16}) {
    const Outcome outcome = simulate({.replicas = replicas, .inflight = 384, .seed = 3, .slowdown = 3});
    EXPECT_NEAR(outcome.served[1] / outcome.served[0], 3, 0.6) << replicas;
    EXPECT_GE(outcome.hit_rate, 0.87);
  }
}

TEST(Breaker, EjectsForLongerEachTimeUntilASuccess) {
  Breaker breaker(Seconds(5));
  const auto fail_thrice = [&](Seconds now) {
    return !breaker.failed(now) && !breaker.failed(now) && breaker.failed(now);
  };
  Seconds now(100);
  EXPECT_TRUE(fail_thrice(now));
  for (const int seconds : {5, 10, 20, 40, 80, 80}) {
    EXPECT_FALSE(breaker.failed(now));
    breaker.succeeded(now);
    now += Seconds(seconds);
    EXPECT_TRUE(breaker.ejected(now - Seconds(0.1)) && !breaker.ejected(now)) << seconds;
    EXPECT_TRUE(breaker.failed(now));
  }
  breaker.succeeded(now + Seconds(80));
  EXPECT_TRUE(fail_thrice(now + Seconds(80)));
}

// Changes reach a replica, miss it, or take effect with their answer lost, and now and then it restarts.
TEST(Intent, AReplicaThatHasCaughtUpHoldsJustWhatIsWanted) {
  using Kind = Change::Kind;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Intent intent;
    Holdings holdings;
    std::map<std::string, std::uint64_t> wanted;
    std::map<std::string, std::uint64_t> loaded;
    bool paused = false;
    const auto take = [&](const Change& change) {
      if (change.kind == Kind::kLoad) return loaded.emplace(change.adapter, change.serial).second ? 200 : 400;
      if (change.kind == Kind::kUnload) return loaded.erase(change.adapter) > 0 ? 200 : 404;
      paused = change.kind == Kind::kPause;
      return 200;
    };
    const auto send = [&](const Change& change) {
      const unsigned fate = random() % 4;
      if (fate == 0) return;
      const int status = take(change);
      holdings.record(change, fate == 1 ? Holdings::kNoAnswer : status);
    };
    const auto next_step = [&] {
      std::vector<net::ListedModel> models;
      models.reserve(loaded.size());
      for (const auto& [name, serial] : loaded) models.push_back({.name = name, .is_adapter = true});
      return intent.next_step(holdings, models);
    };

    for (int event = 0; event < 100; ++event) {
      const std::string name(1, static_cast<char>('a' + random() % 3));
      const unsigned what = random() % 6;
      if (what == 0) {
        loaded.clear();
        paused = false;
        holdings.doubt();
      } else if (what == 1) {
        const Change change{intent.paused() ? Kind::kResume : Kind::kPause, {}, {}, intent.next_serial()};
        intent.begin_switch(change);
        send(change);
        intent.end_switch(change, true);
      } else if (what == 2) {
        for (int steps = 0; const std::optional<Change> step = next_step(); ++steps) {
          ASSERT_LT(steps, 100) << "seed " << seed;
          send(*step);
        }
        ASSERT_EQ(loaded, wanted) << "seed " << seed;
        ASSERT_EQ(paused, intent.paused()) << "seed " << seed;
      } else if (wanted.erase(name) > 0) {
        intent.forget(name);
        send(Change::unload(name));
      } else {
        const Change load{Kind::kLoad, {}, name, wanted[name] = intent.next_serial()};
        send(load);
        intent.want(load);
      }
    }
  }
}

bool may_add(Options options, const char* url) {
  options.upstreams = {"http://first:8000/a"};
  return check_may_add(options, net::Url::parse(url)).empty();
}

TEST(Access, AddingAReplicaCannotDrawTheTokenOut) {
  EXPECT_TRUE(may_add({}, "http://any"));
  EXPECT_TRUE(may_add({.hf_token = "hf"}, "http://any"));
  EXPECT_TRUE(may_add({.api_key = "same", .upstream_token = "same"}, "http://any"));
  EXPECT_TRUE(may_add({.upstream_token = "t"}, "http://first:8000/b"));
  for (const char* url : {"http://any", "http://first:8001", "https://first:8000", "https://a.hf.jobs"})
    EXPECT_FALSE(may_add({.api_key = "key", .upstream_token = "t"}, url)) << url;
  EXPECT_TRUE(may_add({.upstream_token = "hf", .hf_token = "hf"}, "https://a.hf.jobs"));
  EXPECT_FALSE(may_add({.upstream_token = "hf", .hf_token = "hf"}, "http://a.hf.jobs"));

  const Options listed{.allowed_upstreams = {"http://gpu-*:8000", "https://*.example.com"}};
  for (const char* url : {"http://gpu-7:8000", "https://a.example.com:9/p"}) EXPECT_TRUE(may_add(listed, url)) << url;
  for (const char* url : {"http://gpu-7:8001", "http://gpu-7.example.org:8000", "https://a.example.com.example.org",
                          "https://example.org/a.example.com", "http://a.example.com"}) {
    EXPECT_FALSE(may_add(listed, url)) << url;
  }
}

TEST(Access, TheHuggingFaceTokenGoesToItsJobsAlone) {
  const auto token = [](const char* url) { return token_for({.hf_token = "hf"}, net::Url::parse(url)); };
  EXPECT_EQ(token("https://id--8000.hf.jobs"), "hf");
  for (const char* url : {"http://id.hf.jobs", "https://nothf.jobs", "https://id.hf.jobs.example.org"})
    EXPECT_EQ(token(url), "") << url;
}

TEST(Access, WithoutAKeyOnlyThisMachineEditsTheFleet) {
  EXPECT_EQ(check_may_edit_fleet({}, {.from_loopback = true}), "");
  EXPECT_NE(check_may_edit_fleet({}, {}), "");
  EXPECT_EQ(check_may_edit_fleet({.api_key = "key"}, {}), "");
}

}  // namespace
}  // namespace noria::router
