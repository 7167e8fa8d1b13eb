#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "noria/base/cores.h"
#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/base/parallel.h"
#include "support/temp_dir.h"

namespace noria {
namespace {

TEST(ParallelFor, RunsEachTaskOnceForConcurrentAndNestedCallers) {
  set_thread_count(4);
  std::vector<int> runs(3 * 50 * 4);
  {
    std::vector<std::jthread> callers;
    callers.reserve(3);
    for (std::size_t caller = 0; caller < 3; ++caller) {
      callers.emplace_back([&, caller] {
        for (int round = 0; round < 100; ++round) {
          parallel_for(
              50, [&](std::size_t i) { parallel_for(4, [&](std::size_t j) { ++runs[(caller * 50 + i) * 4 + j]; }); });
        }
      });
    }
  }
  EXPECT_EQ(runs, std::vector<int>(runs.size(), 100));
}

TEST(ParallelFor, RethrowsAndStaysUsable) {
  set_thread_count(4);
  const auto fail_once = [](std::size_t i) {
    if (i == 37) throw Corrupt("task {}", i);
  };
  EXPECT_THROW(parallel_for(100, fail_once), Corrupt);
  std::atomic<int> runs = 0;
  parallel_for(100, [&](std::size_t) { ++runs; });
  EXPECT_EQ(runs, 100);
}

TEST(Files, ReplacesWholeFilesAndLeavesNothingElse) {
  const testing::TempDir dir;
  write_file(dir / "a/b.txt", "the first content");
  write_file(dir / "a/b.txt", std::string("2\0nd", 4));
  EXPECT_EQ(read_file(dir / "a/b.txt"), std::string("2\0nd", 4));
  EXPECT_THROW(write_file(dir / "a", "a folder is in the way"), Error);
  EXPECT_EQ(std::distance(std::filesystem::recursive_directory_iterator(dir.path()), {}), 2);
  EXPECT_THROW(read_file(dir / "missing"), NotFound);
}

TEST(Cores, AreThoseOfTheTightestCgroupAboveTheProcess) {
  const auto cores_with = [](const std::vector<std::pair<std::string, std::string>>& files) {
    const testing::TempDir dir;
    for (const auto& [name, text] : files) write_file(dir / "root" / name, text);
    return cgroup_cores(dir / "root");
  };
  EXPECT_EQ(cores_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}), std::nullopt);
  EXPECT_EQ(cores_with({{"proc/self/cgroup", "0::/pod/id\n"}, {"sys/fs/cgroup/cpu.max", "150000 100000\n"}}), 1.5);
  EXPECT_EQ(cores_with({{"proc/self/cgroup", "0::/slurm/job/step\n"},
                        {"sys/fs/cgroup/slurm/job/step/cpu.max", "800000 100000\n"},
                        {"sys/fs/cgroup/slurm/job/cpu.max", "200000 50000\n"}}),
            4);
  for (const auto& [quota, cores] : {std::pair("300000", std::optional(3.0)), {"-1", std::nullopt}}) {
    EXPECT_EQ(cores_with({{"proc/self/cgroup", "6:cpuset:/\n5:cpu,cpuacct:/docker/id\n0::/\n"},
                          {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota},
                          {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}}),
              cores);
  }
}

}  // namespace
}  // namespace noria
