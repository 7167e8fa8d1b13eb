#pragma once

#include <chrono>
#include <functional>
#include <stdexcept>
#include <thread>

#include "noria/base/time.h"

namespace noria::testing {

// Only keeps a broken test from hanging. No test depends on its value.
inline constexpr Seconds kPatience{60};

// Whether the condition came to hold in time.
inline bool eventually(const std::function<bool()>& condition) {
  const Seconds deadline = monotonic_now() + kPatience;
  while (!condition()) {
    if (monotonic_now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

inline void wait_until(const std::function<bool()>& condition) {
  if (!eventually(condition)) throw std::runtime_error("the awaited condition never held");
}

}  // namespace noria::testing
