#pragma once

#include <map>
#include <utility>

#include "noria/base/time.h"
#include "noria/base/types.h"
#include "noria/rollout/tally.h"

namespace noria::rollout {

// The integral over time of a level that holds until it is set again. For a condition, that is how long it held.
class Integral {
 public:
  void set(double level, Seconds now) {
    sum_ = total(now);
    level_ = level;
    since_ = now;
  }
  double total(Seconds now) const { return sum_ + level_ * (now - since_).count(); }
  // What was added since the last call.
  double take(Seconds now) { return total(now) - std::exchange(taken_, total(now)); }

 private:
  double level_ = 0;
  Seconds since_{};
  double sum_ = 0;
  double taken_ = 0;
};

// How long the trainer's versions take to be served. One that is skipped counts until a later one is served.
class VersionLag {
 public:
  explicit VersionLag(Version first) : newest_(first) {}

  void observe(Version trainer, Version served, Seconds now) {
    if (std::exchange(newest_, trainer) != trainer) made_at_.emplace(trainer, now);
    while (!made_at_.empty() && made_at_.begin()->first <= served)
      lag_.add((now - made_at_.extract(made_at_.begin()).mapped()).count());
  }
  // The mean over the versions served since the last call, or NaN.
  double take() { return std::exchange(lag_, {}).mean(); }

 private:
  Version newest_;
  std::map<Version, Seconds> made_at_;
  Tally lag_;
};

}  // namespace noria::rollout
