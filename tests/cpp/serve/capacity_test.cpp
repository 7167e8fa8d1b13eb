#include "noria/serve/capacity.h"

#include <gtest/gtest.h>

#include <cmath>
#include <fstream>

#include "noria/base/error.h"
#include "support/temp_dir.h"
#include "support/throws.h"

namespace noria::serve {
namespace {

using testing::Fails;

constexpr double kGib = 1 << 30;
// Qwen3-8B in bf16.
constexpr Footprint kModel{.max_positions = 40'960,
                           .weight_bytes = 16'381'470'720,
                           .slot_bytes = 147'456,
                           .token_bytes = 198'656,
                           .sequence_bytes = 1'823'232,
                           .rank_bytes = 11'535'872};

model::Memory card(double total_gib, double others_gib = 0) {
  const auto weights = static_cast<double>(kModel.weight_bytes);
  return {.peak = weights, .free = (total_gib - others_gib) * kGib - weights, .total = total_gib * kGib};
}

Options for_a_run() {
  Options options;
  options.max_loras = 6;
  options.max_lora_rank = 16;
  return options;
}

double cache_gib(const Capacity& capacity) {
  return static_cast<double>(capacity.blocks * kBlockTokens * kModel.slot_bytes) / kGib;
}

// With a full step running and every adapter loaded.
double used_gib(const Capacity& capacity, const Options& options) {
  const std::int64_t beside = kModel.weight_bytes + capacity.max_step_tokens * kModel.token_bytes +
                              capacity.max_sequences * kModel.sequence_bytes +
                              options.max_loras * options.max_lora_rank * kModel.rank_bytes;
  return cache_gib(capacity) + static_cast<double>(beside) / kGib;
}

model::Memory host(double free_gib) { return {.peak = 0, .free = free_gib * kGib, .total = 512 * kGib}; }

TEST(Capacity, TheCpuGetsAThirdOfWhatIsFreeAndSmallSteps) {
  for (const double free : {3.0, 12.0, 96.0}) {
    const Capacity capacity = plan_capacity({}, kModel, host(free), true);
    EXPECT_NEAR(cache_gib(capacity), free / 3, 0.01);
    EXPECT_EQ(capacity.max_model_len, std::min(capacity.blocks * kBlockTokens, kModel.max_positions));
    EXPECT_EQ(capacity.max_sequences, 128);
    EXPECT_EQ(capacity.max_step_tokens, 512);
  }
}

TEST(Capacity, TheCpusCacheStaysWithinTheLimitOfEveryCgroupAboveTheProcess) {
  const auto gib_with = [](std::vector<std::pair<std::string, std::string>> files) {
    const testing::TempDir root;
    files.emplace_back("proc/meminfo", "MemTotal: 536870912 kB\nMemFree: 1 kB\nMemAvailable: 314572800 kB\n");
    for (const auto& [name, content] : files) {
      std::filesystem::create_directories((root.path() / name).parent_path());
      std::ofstream(root.path() / name) << content;
    }
    return cache_gib(plan_capacity({}, kModel, model::host_memory(root.path()), true));
  };
  const auto gib = [](std::int64_t count) { return std::to_string(count << 30); };
  EXPECT_NEAR(gib_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "max"}}), 100, 0.01);
  EXPECT_NEAR(gib_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", gib(6)}}), 2, 0.01);
  EXPECT_NEAR(gib_with({{"proc/self/cgroup", "0::/slurm/job/step\n"},
                        {"sys/fs/cgroup/slurm/job/step/memory.max", "max"},
                        {"sys/fs/cgroup/slurm/job/memory.max", gib(16)},
                        {"sys/fs/cgroup/slurm/job/memory.stat", "file 999\nanon " + gib(4)}}),
              4, 0.01);
  EXPECT_NEAR(gib_with({{"proc/self/cgroup", "5:cpu:/\n4:memory:/docker/id\n0::/\n"},
                        {"sys/fs/cgroup/memory/memory.limit_in_bytes", gib(10)},
                        {"sys/fs/cgroup/memory/memory.stat", "rss 0\ntotal_rss " + gib(1)}}),
              3, 0.01);
}

TEST(Capacity, ReplicasOnOneHostDivideThatThirdAndLeaveRoomForEachOthersWeights) {
  Options options;
  options.colocated_replicas = 4;
  const double weights_gib = static_cast<double>(kModel.weight_bytes) / kGib;
  EXPECT_NEAR(4 * cache_gib(plan_capacity(options, kModel, host(100), true)), (100 - 3 * weights_gib) / 3, 0.01);
  options.max_model_len = 40'000;
  EXPECT_EQ(plan_capacity(options, kModel, host(8), true).max_model_len, 40'000);
  EXPECT_THAT([&] { plan_capacity(options, kModel, host(4), true); }, Fails<BadInput>("fewer than max_model_len"));
}

TEST(Capacity, ASmallModelTakesNoMoreOfTheHostThanAFullBatchCanUse) {
  const Footprint small{.max_positions = 512, .slot_bytes = 1024};
  EXPECT_EQ(plan_capacity({}, small, host(64), true).blocks, 128 * 33);
}

TEST(Capacity, RecurrentStatesArePartOfTheCacheAndLimitTheBatch) {
  Footprint hybrid = kModel;
  hybrid.state_bytes = 32 << 20;
  Options options;
  for (const auto& [gib, sequences] : {std::pair{0.125, 1}, {2.0, 24}, {64.0, 128}}) {
    options.kv_cache_gib = gib;
    const Capacity capacity = plan_capacity(options, hybrid, host(100), true);
    EXPECT_EQ(capacity.max_sequences, sequences);
    EXPECT_GE(capacity.snapshots.value(), 1);
    const double used = cache_gib(capacity) + static_cast<double>(sequences + *capacity.snapshots) / 32;
    EXPECT_LE(used, gib);
    EXPECT_GT(used, gib - 0.01);
  }
  options.kv_cache_gib = 0.1;
  EXPECT_THAT([&] { plan_capacity(options, hybrid, host(100), true); }, Fails<BadInput>("need 0.125 GiB"));
}

TEST(Capacity, AReplicaFillsItsShareOfACardAndNoMore) {
  for (const double total : {48.0, 80.0, 141.0}) {
    for (const double share : {0.45, 0.9, 1.0}) {
      Options options = for_a_run();
      options.gpu_memory_utilization = share;
      const Capacity capacity = plan_capacity(options, kModel, card(total), false);
      EXPECT_LT(used_gib(capacity, options), share * total - 0.5) << total << " " << share;
      EXPECT_GT(used_gib(capacity, options), share * total - 2) << total << " " << share;
      EXPECT_EQ(capacity.max_sequences, 256);
      EXPECT_EQ(capacity.max_step_tokens, 4096);
    }
  }
}

TEST(Capacity, ItTakesNoMoreThanOtherProgramsLeave) {
  const Options options = for_a_run();
  EXPECT_NEAR(used_gib(plan_capacity(options, kModel, card(80, 50), false), options), 29, 0.5);
}

TEST(Capacity, ItTakesNoMoreThanAFullBatchCanUse) {
  Options options = for_a_run();
  options.max_num_seqs = 8;
  options.max_model_len = 1000;
  const Capacity capacity = plan_capacity(options, kModel, card(80), false);
  EXPECT_EQ(capacity.blocks, 8 * 63);
  EXPECT_EQ(capacity.max_model_len, 1000);
}

TEST(Capacity, TheDefaultAdapterLimitsLeaveASmallCardACache) {
  const Capacity capacity = plan_capacity({}, kModel, card(24), false);
  EXPECT_GT(cache_gib(capacity), 2);
  EXPECT_EQ(capacity.max_model_len, capacity.blocks * kBlockTokens);
}

TEST(Capacity, AGivenCacheSizeOutranksTheShareButMustBeFree) {
  Options options;
  options.gpu_memory_utilization = 0.1;
  options.kv_cache_gib = 9;
  EXPECT_EQ(cache_gib(plan_capacity(options, kModel, card(80), false)), 9);
  EXPECT_THAT([&] { plan_capacity(options, kModel, card(24), false); },
              Fails<BadInput>("9 GiB", "8.7 GiB that are free"));
}

TEST(Capacity, WhatCannotBeMetIsRefusedByName) {
  Options options = for_a_run();
  const auto on = [&](const model::Memory& memory) {
    return [&, memory] { plan_capacity(options, kModel, memory, false); };
  };
  EXPECT_THAT(on(card(16)), Fails<BadInput>("weights take 15.3 GiB", "gpu_memory_utilization 0.9 allows 14.4 GiB"));
  EXPECT_THAT(on(card(80, 64)), Fails<BadInput>("other programs leave 16.0 GiB"));
  options.max_model_len = 40'000;
  EXPECT_THAT(on(card(24)), Fails<BadInput>("fewer than max_model_len 40000"));
  options.max_model_len = 50'000;
  EXPECT_THAT(on(card(80)), Fails<BadInput>("past the model's context of 40960"));
  for (const double share : {0.0, 1.5, std::nan("")}) {
    options.gpu_memory_utilization = share;
    EXPECT_THAT(on(card(80)), Fails<BadInput>("gpu_memory_utilization must be"));
  }
  options.max_num_seqs = 0;
  EXPECT_THAT(on(card(80)), Fails<BadInput>("max_num_seqs"));
}

}  // namespace
}  // namespace noria::serve
