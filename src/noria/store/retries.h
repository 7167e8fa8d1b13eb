#pragma once

#include <atomic>
#include <stop_token>
#include <string>

#include "noria/store/pacing.h"

namespace noria::store {

// Returns false if it was stopped.
bool pause(Seconds time, const std::stop_token& stop);

// Waits between the attempts of a bucket's requests, and now and then warns of it. Any thread may call it.
class Retries {
 public:
  // Returns when it is time for the next attempt. Throws Retryable if there is to be none, and Error on a stop.
  void wait(Backoff& backoff, const std::string& problem, Seconds asked, const std::stop_token& stop);

 private:
  std::atomic<Seconds> next_warning_{};
};

}  // namespace noria::store
