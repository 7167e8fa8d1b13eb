#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "noria/base/parallel.h"
#include "noria/weights/safetensors.h"
#include "simulated_store.h"
#include "support/random_weights.h"
#include "support/temp_dir.h"

namespace noria::testing {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
inline constexpr unsigned kSchedulesPerKind = 100;  // These builds are many times slower.
#else
inline constexpr unsigned kSchedulesPerKind = 1000;
#endif
inline constexpr Seconds kTimeWithFaults{16};
inline constexpr Seconds kTimeToConverge{600};

// Scratch files on a disk would take half of the time.
class ScratchInMemory {
 public:
  ScratchInMemory() {
    if (access("/dev/shm", W_OK) == 0) setenv("TMPDIR", "/dev/shm", 1);
  }
  ~ScratchInMemory() { setenv("TMPDIR", usual_.c_str(), 1); }

 private:
  std::filesystem::path usual_ = std::filesystem::temp_directory_path();
};

// Calls run(seed, the base model's folder, counts) until a test fails. NORIA_SCHEDULES replaces the number of seeds,
// and NORIA_FIRST_SCHEDULE the first.
template <class Run>
void run_schedules(RandomWeights base_model, unsigned schedules, const Run& run) {
  if (const char* wanted = std::getenv("NORIA_SCHEDULES")) schedules = std::stoul(wanted);
  const char* first_wanted = std::getenv("NORIA_FIRST_SCHEDULE");
  const unsigned first = first_wanted != nullptr ? std::stoul(first_wanted) : 1;
  const ScratchInMemory scratch;
  spdlog::set_level(spdlog::level::off);
  const std::size_t threads = thread_count();
  set_thread_count(1);
  const TempDir base;
  save_safetensors(base_model.live().tensors(), {}, base / "model.safetensors");
  FaultCounts counts{};
  for (unsigned seed = first; seed < first + schedules && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    run(seed, base.path(), counts);
  }
  set_thread_count(threads);
  fmt::print("faults of each kind: {}\n", fmt::join(counts, " "));
  EXPECT_GE(std::ranges::min(counts), schedules / 10);
}

}  // namespace noria::testing
