#pragma once

#include <algorithm>

#include "noria/base/time.h"

namespace noria::router {

// Ejects a replica that passes its health checks but fails requests. It has no sockets and no clock.
//
// Three failures in a row eject it. Once it is back, one more failure ejects it for twice as long, up to 16 times the
// first time, and one success clears its record.
class Breaker {
 public:
  explicit Breaker(Seconds first_time) : first_time_(first_time) {}

  bool ejected(Seconds now) const { return now < until_; }

  // True if this ejects it. The rest of a burst, which ends after that, counts for nothing.
  bool failed(Seconds now) {
    if (ejected(now) || ++failures_ < kStrikes) return false;
    until_ = now + first_time_ * (1 << std::min(failures_ - kStrikes, kMaxDoublings));
    return true;
  }

  void succeeded(Seconds now) {
    if (!ejected(now)) failures_ = 0;
  }

 private:
  static constexpr int kStrikes = 3;
  static constexpr int kMaxDoublings = 4;

  Seconds first_time_;
  Seconds until_{0};
  int failures_ = 0;
};

}  // namespace noria::router
