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
  const auto one_of = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  World world{.length_sigma = one_of({0.7, 1.0, 1.3}), .seed = seed, .replicas = 1 << (seed % 7)};
  const double mean_length = 100 * std::exp(world.length_sigma * world.length_sigma / 2);
  Hardware& hardware = world.hardware;
  hardware.slots = std::min(one_of({16, 64, 256}), std::max(16, most_slots / world.replicas));
  // From bound by memory traffic, where a full batch is hardly slower than one request, to bound by arithmetic.
  hardware.step_per_slot = one_of({0.3, 2.0, 12.0}) / hardware.slots;
  hardware.prefill_per_token = hardware.step_per_slot / 4;
  // One replica in three has a cache for only half of its slots.
  hardware.cache_tokens = 1200 + one_of({0.5, 4.0, 4.0}) * hardware.slots * (hardware.prompt_tokens + mean_length);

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
  world.reward = 0;
  world.rewards_at_once = slots;
  return {options, world};
}

TEST(InflightSweep, TheDefaultComesWithinFivePercentOfTheBestFixedLimit) {
  const char* asked = std::getenv("NORIA_SWEEP_FLEETS");
  const int fleets = asked != nullptr ? std::stoi(asked) : 3;
  std::map<std::string, Tally> shares;
  Tally stale;
  fmt::print(
      "| Seed | Replicas | Slots each | Best fixed limit | Default's mean limit | Stale tokens | Default | "
      "Default with no load report | Fixed 128 |\n|---|---|---|---|---|---|---|---|---|\n");
  for (int seed = 0; seed < fleets; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    // Small replicas keep the everyday sweep quick.
    const Case drawn = draw(seed, asked != nullptr ? 512 : 16);
    const auto seconds = [&](int limit, bool reports_load) {
      Case changed = drawn;
      changed.options.max_inflight_tasks = limit;
      changed.world.reports_load = reports_load;
      return Simulation(changed.options, changed.world).now.count();
    };
    const double with_128 = seconds(128, false);
    std::pair best(with_128, 128);
    for (const double fill : {0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 16.0}) {
      const int limit = static_cast<int>(fill * drawn.world.hardware.slots * drawn.world.replicas);
      best = std::min(best, {seconds(limit, false), limit});
    }
    const Simulation tuned(drawn.options, drawn.world);
    const double share = 100 * best.first / tuned.now.count();
    const double blind = 100 * best.first / seconds(Options::kSelfTuning, false);
    const double wasted =
        100.0 * (tuned.ledger.stale + tuned.cancelled_tokens) / (tuned.ledger.generated + tuned.cancelled_tokens);
    fmt::print("| {} | {} | {} | {} | {:.0f} | {:.2f}% | {:.1f}% | {:.1f}% | {:.1f}% |\n", seed, drawn.world.replicas,
               drawn.world.hardware.slots, best.second, tuned.mean("rollout/inflight_cap"), wasted, share, blind,
               100 * best.first / with_128);
    EXPECT_GE(share, 95);
    EXPECT_LT(wasted, 1);
    shares["The default"].add(share);
    shares["The default with no load report"].add(blind);
    shares["A fixed 128"].add(100 * best.first / with_128);
    stale.add(wasted);
  }
  fmt::print("\n| Share of the best fixed limit's throughput | Least | Mean |\n|---|---|---|\n");
  for (const auto& [name, tally] : shares) fmt::print("| {} | {:.1f}% | {:.1f}% |\n", name, tally.min(), tally.mean());
  fmt::print("\nStale tokens with the default: at most {:.2f}%.\n", stale.max());
}

}  // namespace
}  // namespace noria::rollout
