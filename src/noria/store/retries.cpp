#include "noria/store/retries.h"

#include <spdlog/spdlog.h>

#include <condition_variable>
#include <mutex>
#include <random>

#include "noria/base/error.h"

namespace noria::store {
namespace {

constexpr Seconds kWarningInterval{15};

}  // namespace

bool pause(Seconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  return !stop.stop_requested();
}

void Retries::wait(Backoff& backoff, const std::string& problem, Seconds asked, const std::stop_token& stop) {
  std::random_device random;
  const Seconds now = monotonic_now();
  const std::optional<Seconds> time = backoff.after_failure(now, asked, std::uniform_real_distribution()(random));
  if (!time) throw Retryable("gave up on {}", problem);
  // Single failures are routine.
  if (time->count() > 0.5 && now >= next_warning_.load()) {
    next_warning_ = now + kWarningInterval;
    spdlog::warn("still trying {}", problem);
  }
  if (!pause(*time, stop)) throw Error("stopped trying {}", problem);
}

}  // namespace noria::store
