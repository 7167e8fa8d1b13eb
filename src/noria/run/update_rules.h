#pragma once

#include <cstdint>
#include <functional>
#include <limits>

#include "noria/base/error.h"
#include "noria/run/options.h"

// What every learner's AdamW has in common.
namespace noria::run {

class NotFinite : public Error {
 public:
  using Error::Error;
};

// The rate of the update that follows `steps` finished ones, as in transformers: a warm-up starts at zero.
double learning_rate_at(const OptimizerOptions& options, std::int64_t steps);

// Refuses an update before it is made, so that the weights and moments that it would ruin can still be saved. It
// keeps an upper bound on the weights, and has them measured only when that comes near the limit.
class OverflowGuard {
 public:
  // `limit` is the largest number that every type of the trained weights holds.
  OverflowGuard(OptimizerOptions options, double limit) : options_(std::move(options)), limit_(limit) {}

  // Throws NotFinite unless the update after `steps` is safe. `largest_weight` returns the largest magnitude on any
  // rank. Ranks that give the same arguments call it at the same steps.
  void check(std::int64_t steps, double grad_norm, const std::function<double()>& largest_weight);

 private:
  OptimizerOptions options_;
  double limit_;
  double bound_ = std::numeric_limits<double>::infinity();
  double largest_gradient_ = 0;
};

}  // namespace noria::run
