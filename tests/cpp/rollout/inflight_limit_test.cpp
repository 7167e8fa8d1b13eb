#include "noria/rollout/inflight_limit.h"

#include <gmock/gmock.h>

#include "noria/base/error.h"
#include "rollout/simulation.h"

namespace noria::rollout {
namespace {

using ::testing::AllOf;
using ::testing::Ge;
using ::testing::Le;

const Options kRoomyBudget{.max_completion_length = 400, .groups_per_step = 4, .max_steps = 150, .max_staleness = 30};

double mean_between(const Simulation& run, const std::string& metric, int first, int last) {
  Tally tally;
  for (int step = first; step < last; ++step) tally.add(run.records.at(step).at(metric));
  return tally.mean();
}

TEST(InflightLimit, FollowsReplicasThatJoinAndLeave) {
  const Simulation run(
      kRoomyBudget, {.step = 0.01, .replicas = 1, .hardware = {.slots = 48}, .replicas_from_step = {{40, 3}, {90, 2}}});
  for (const auto& [first, replicas] : {std::pair(25, 1), {75, 3}, {115, 2}}) {
    EXPECT_THAT(mean_between(run, "rollout/inflight_cap", first, first + 15) / (48 * replicas), AllOf(Ge(1), Le(1.6)));
    EXPECT_GT(mean_between(run, "rollout/generated_tok_s", first, first + 15), 0.85 * replicas * 48 / 0.001);
    EXPECT_EQ(run.records[first].at("replicas/up"), replicas);
  }
}

TEST(InflightLimit, StaysWithinWhatTheCacheHolds) {
  const Simulation run(kRoomyBudget,
                       {.step = 0.01, .replicas = 1, .hardware = {.slots = 1000, .cache_tokens = 12'000}});
  EXPECT_THAT(mean_between(run, "rollout/kv_cache_usage", 60, 120), AllOf(Ge(0.75), Le(0.97)));
}

TEST(InflightLimit, StopsWhereThroughputDoesWithoutAnyLoadReport) {
  const Simulation run(kRoomyBudget, {.step = 0.01, .replicas = 1, .hardware = {.slots = 40}, .reports_load = false});
  EXPECT_THAT(mean_between(run, "rollout/inflight_cap", 80, 120), AllOf(Ge(40), Le(300)));
  EXPECT_GT(mean_between(run, "rollout/saturated_s", 80, 120), 0.8 * mean_between(run, "perf/rollout_wait_s", 80, 120));
}

TEST(InflightLimit, AFixedLimitStaysAndIsBlamed) {
  Options options = kRoomyBudget;
  options.max_inflight_tasks = 10;
  const Simulation run(options, {.step = 0.01, .replicas = 2, .replicas_from_step = {{40, 3}}});
  EXPECT_EQ(run.mean("rollout/inflight_cap"), 10);
  EXPECT_GT(run.mean("rollout/inflight_block_s") * options.max_steps, 0.9 * run.now.count());
  EXPECT_EQ(run.mean("rollout/saturated_s"), 0);
}

TEST(InflightLimit, NeverExceedsTheStalenessBudget) {
  const Simulation run({.groups_per_step = 2, .max_steps = 40, .max_staleness = 1}, {.step = 0.01, .replicas = 8});
  EXPECT_EQ(run.mean("rollout/inflight_cap"), 2 * 2 * 8);
  EXPECT_GT(run.mean("rollout/staleness_block_s") * 40, 0.8 * run.now.count());
}

TEST(ReplicaMetrics, ComeFromTheRoutersFiguresAndSurviveARestart) {
  const auto body = [](int tokens, int hits, int running) {
    return fmt::format(R"({{"upstreams": [7, {{"url": "a", "state": "down"}}, {{"url": "b", "state": "up", "version": 4,
        "running": {}, "waiting": null, "generated_tokens": {}, "prefix_cache_hits": {}, "prefix_cache_queries": {}}}]}})",
                       running, tokens, hits, 4 * hits);
  };
  ReplicaMetrics replicas;
  replicas.observe(parse_upstreams(body(1000, 10, 1)), Seconds(1));
  replicas.observe(parse_upstreams(body(1200, 30, 2)), Seconds(3));
  replicas.observe(parse_upstreams(body(5, 0, 6)), Seconds(4));
  EXPECT_EQ(replicas.take(), (metrics::Record{{"replicas/up", 1},
                                              {"replicas/0/version", 4},
                                              {"replicas/0/running", 3},
                                              {"replicas/0/generated_tok_s", 100},
                                              {"replicas/0/prefix_cache_hit_frac", 0.25},
                                              {"rollout/vllm_running_requests", 3}}));
  EXPECT_EQ(replicas.take().at("replicas/0/running"), 6);
  EXPECT_THROW(parse_upstreams(R"({"detail": "Not Found"})"), BadInput);
}

}  // namespace
}  // namespace noria::rollout
