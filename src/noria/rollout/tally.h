#pragma once

#include <cmath>
#include <cstddef>

namespace noria::rollout {

// The mean and extremes of the values that are not NaN. Each is NaN until there is one.
class Tally {
 public:
  void add(double value) {
    if (std::isnan(value)) return;
    sum_ += value;
    ++count_;
    min_ = std::fmin(min_, value);
    max_ = std::fmax(max_, value);
  }

  double mean() const { return count_ > 0 ? sum_ / static_cast<double>(count_) : NAN; }
  double min() const { return min_; }
  double max() const { return max_; }

 private:
  double sum_ = 0;
  std::size_t count_ = 0;
  double min_ = NAN;
  double max_ = NAN;
};

}  // namespace noria::rollout
