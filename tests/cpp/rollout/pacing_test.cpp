#include <gtest/gtest.h>

#include "rollout/simulation.h"

namespace noria::rollout {
namespace {

Options run_of(int steps) { return {.groups_per_step = 4, .max_steps = steps}; }

TEST(Pacing, LittleGoesStaleWhicheverStageIsSlowest) {
  const std::map<std::string, World> worlds{{"trainer", {.step = 5}},
                                            {"generation", {.step = 0.05}},
                                            {"balanced", {.step = 0.3}},
                                            {"bucket", {.step = 0.3, .publish = 2}},
                                            {"reward", {.step = 0.1, .reward = 0.3}},
                                            {"faults", {.step = 0.3, .failure_rate = 0.1}}};
  unsigned seed = 0;
  for (auto [slowest, world] : worlds) {
    for (const int staleness : {0, 1, 4}) {
      for (const int sync_steps : {1, 3}) {
        world.seed = ++seed;
        SCOPED_TRACE(slowest + ", seed " + std::to_string(seed));
        Options options = run_of(67);
        options.start_step = 7;
        options.start_version = 100;
        options.max_staleness = staleness;
        options.weight_sync_steps = sync_steps;
        options.max_inflight_tasks = seed % 5 == 0 ? 5 : 128;
        const Simulation run(options, world);
        EXPECT_LT(run.ledger.stale + run.cancelled_tokens, 0.02 * run.ledger.generated);
        if (staleness == 0) {
          EXPECT_EQ(run.ledger.stale, 0);
        }
        EXPECT_EQ(std::set(run.trained_prompts.begin(), run.trained_prompts.end()).size(), 60 * 4);
      }
    }
  }
}

TEST(Pacing, ASlowTrainerGetsFreshSamplesWithoutWaiting) {
  const Simulation run(run_of(100), {.step = 5});
  EXPECT_LT(run.mean("sample/staleness_mean"), 1.1);
  EXPECT_LT(run.now.count(), 1.01 * 100 * 5);
  EXPECT_GT(run.mean("rollout/backpressure_s"), 1);
}

TEST(Pacing, SlowGenerationKeepsItsSlotsBusy) {
  Options options = run_of(200);
  options.max_inflight_tasks = 32;
  // Room for the longest completion, so that the slots are the limit and not the staleness budget.
  options.max_staleness = 16;
  const World world{.step = 0.05};
  const Simulation run(options, world);
  EXPECT_GT(run.ledger.generated * world.token / 32, 0.85 * run.now.count());
  EXPECT_GT(run.mean("perf/rollout_wait_s"), world.step);
}

TEST(Pacing, GenerationThatOutlastsAStepRunsFurtherAhead) {
  const World world{.step = 0.5};
  const Simulation run(run_of(200), world);
  EXPECT_LT(run.now.count(), 200 * world.step / 0.95);
}

TEST(Pacing, TheQueueLimitHoldsGenerationBack) {
  Options options = run_of(50);
  options.queue_maxsize = 40;
  const Simulation run(options, {.step = 0.5});
  for (const auto& record : run.records) EXPECT_LE(record.at("sample/rollout_queue_size"), 8);
}

TEST(Lookahead, ShrinksAgainWhenGroupsAreLeftOver) {
  Lookahead lookahead(4);
  const auto limit = [&] {
    int live = 0;
    while (lookahead.admits(live, false, {})) ++live;
    return live;
  };
  for (int step = 0; step < 4; ++step) lookahead.record({.starved = limit() > 0}, {});
  EXPECT_GT(limit(), 12);
  for (int step = 0; step < 40; ++step) lookahead.record({.spare_groups = limit() - 4}, {});
  EXPECT_EQ(limit(), 4);
}

}  // namespace
}  // namespace noria::rollout
