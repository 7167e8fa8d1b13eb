// The self-tuning limit against every fixed one, on simulated fleets. NORIA_SWEEP_FLEETS sets how many are drawn.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "rollout/simulation.h"

namespace noria::rollout {
namespace {

struct Case {
  Options options;
  World world;
};

// The seed picks the size in turn, from 1 to 64 replicas, and draws everything else.
Case draw(unsigned seed, int most_slots) {
  std::mt19937 random(seed);
  const auto one_of = [&]<class T>(std::initializer_list<T> choices) { return choices.begin()[random() % choices.size()]; };
  World world{.length_sigma = one_of({0.7, 1.0, 1.3}), .seed = seed, .replicas = 1 << (seed % 7)};
  const double mean_length = 100 * std::exp(world.length_sigma * world.length_sigma / 2);
  Hardware& hardware = world.hardware;
  hardware.slots = std::min(one_of({16, 64, 256}), most_slots / world.replicas);
  // From bound by memory traffic, where a full batch is hardly slower than one request, to bound by arithmetic.
  hardware.step_per_slot = one_of({0.3, 2.0, 12.0}) / hardware.slots;
  hardware.prefill_per_token = hardware.step_per_slot / 4;
  // One replica in three has a cache for only half of its slots.
  hardware.cache_tokens = 1200 + one_of({0.5, 4.0, 4.0}) * hardware.slots * (hardware.prompt_tokens + mean_length);
  world.reports_load = one_of({true, true, true, false});

  const int slots = hardware.slots * world.replicas;
  Options options{.max_completion_length = 1024,
                  .groups_per_step = std::max(1, slots / one_of({8, 16, 32})),
                  .max_steps = 100,
                  .weight_sync_steps = one_of({1, 1, 4}),
                  .max_staleness = one_of({1, 4, 4, 8}),
                  .queue_maxsize = 16 * slots};
  const double best_tokens_per_s = slots / (1 + hardware.step_per_slot * hardware.slots) / world.token;
  const double generation_s = options.groups_per_step * options.num_generations * mean_length / best_tokens_per_s;
  world.step = generation_s * one_of({0.2, 0.5, 1.0, 2.0});
  world.publish = world.step * one_of({0.1, 1.0});
  world.reward = world.step / options.groups_per_step / 20;
  return {options, world};
}

TEST(InflightSweep, TheDefaultComesWithinFivePercentOfTheBestFixedLimit) {
  const char* asked = std::getenv("NORIA_SWEEP_FLEETS");
  const int fleets = asked != nullptr ? std::stoi(asked) : 4;
  // Small replicas keep the everyday sweep quick.
  const int most_slots = asked != nullptr ? 1024 : 64;
  Tally share;
  Tally stale;
  Tally share_of_128;
  fmt::print("| Seed | Replicas | Slots each | Load known | Best fixed limit | Default's mean limit | Share of best | "
             "Stale tokens | 128's share |\n|---|---|---|---|---|---|---|---|---|\n");
  for (int seed = 0; seed < fleets; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    auto [options, world] = draw(seed, most_slots);
    const Simulation tuned(options, world);
    auto seconds_with = [&, options = options, world = world](int limit) mutable {
      options.max_inflight_tasks = limit;
      return Simulation(options, world).now.count();
    };
    std::pair best(seconds_with(128), 128);
    const double seconds_with_128 = best.first;
    for (const double fill : {0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0, 16.0}) {
      const int limit = static_cast<int>(fill * world.hardware.slots * world.replicas);
      best = std::min(best, {seconds_with(limit), limit});
    }
    const double own_share = best.first / tuned.now.count();
    const double own_stale =
        1.0 * (tuned.ledger.stale + tuned.cancelled_tokens) / (tuned.ledger.generated + tuned.cancelled_tokens);
    fmt::print("| {} | {} | {} | {} | {} | {:.0f} | {:.1f}% | {:.2f}% | {:.0f}% |\n", seed, world.replicas,
               world.hardware.slots, world.reports_load ? "yes" : "no", best.second, tuned.mean("rollout/inflight_cap"),
               100 * own_share, 100 * own_stale, 100 * best.first / seconds_with_128);
    if (std::getenv("DBG")) fmt::print("|    ^ sigma {} cost {:.1f} kv {:.1f} batch {} s {} w {} step {:.3f} wait {:.3f} pub {:.3f} stalblk {:.3f} capblk {:.3f} sat {:.3f} mean {:.0f}\n", world.length_sigma, world.hardware.step_per_slot*world.hardware.slots, world.hardware.cache_tokens/world.hardware.slots/215, options.groups_per_step*8, options.max_staleness, options.weight_sync_steps, world.step, tuned.mean("perf/rollout_wait_s"), world.publish, tuned.mean("rollout/staleness_block_s"), tuned.mean("rollout/inflight_block_s"), tuned.mean("rollout/saturated_s"), tuned.mean("rollout/inflight_mean"));
    EXPECT_GE(own_share, 0.95);
    EXPECT_LT(own_stale, 0.01);
    share.add(own_share);
    stale.add(own_stale);
    share_of_128.add(best.first / seconds_with_128);
  }
  fmt::print("\nShare of the best fixed limit's throughput: least {:.1f}%, mean {:.1f}%. Stale tokens: most {:.2f}%. "
             "A fixed 128: least {:.0f}%, mean {:.0f}%.\n",
             100 * share.min(), 100 * share.mean(), 100 * stale.max(), 100 * share_of_128.min(), 100 * share_of_128.mean());
}

}  // namespace
}  // namespace noria::rollout
