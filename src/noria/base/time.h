#pragma once

#include <chrono>

namespace noria {

using Seconds = std::chrono::duration<double>;

// Time since an arbitrary origin. Policies take it as an argument, so that tests can simulate it.
inline Seconds monotonic_now() { return std::chrono::steady_clock::now().time_since_epoch(); }

class Stopwatch {
 public:
  double seconds() const { return (monotonic_now() - start_).count(); }

 private:
  Seconds start_ = monotonic_now();
};

}  // namespace noria
