#include "noria/run/update_rules.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace noria::run {
namespace {

// The most that Adam's mean over the root of its square can be, by the Cauchy-Schwarz inequality.
double largest_direction(const OptimizerOptions& options, double largest_gradient) {
  const double beta1 = options.adam_beta1, beta2 = options.adam_beta2;
  if (beta1 * beta1 >= beta2) return largest_gradient / options.adam_epsilon;
  return (1 - beta1) / std::sqrt((1 - beta2) * (1 - beta1 * beta1 / beta2));
}

}  // namespace

double learning_rate_at(const OptimizerOptions& options, std::int64_t steps) {
  const auto warmup = static_cast<double>(options.warmup_steps);
  const auto done = static_cast<double>(steps);
  if (done < warmup) return options.learning_rate * done / warmup;
  const double progress =
      std::min(1.0, (done - warmup) / std::max(1.0, static_cast<double>(options.max_steps) - warmup));
  if (options.lr_scheduler_type == "constant") return options.learning_rate;
  if (options.lr_scheduler_type == "linear") return options.learning_rate * (1 - progress);
  if (options.lr_scheduler_type == "cosine")
    return options.learning_rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
  throw BadInput("lr_scheduler_type \"{}\" is not constant, linear or cosine", options.lr_scheduler_type);
}

void OverflowGuard::check(std::int64_t steps, double grad_norm, const std::function<double()>& largest_weight) {
  if (!std::isfinite(grad_norm)) throw NotFinite("the gradient of step {} is not finite", steps + 1);
  const double clip = options_.max_grad_norm > 0 ? options_.max_grad_norm : grad_norm;
  largest_gradient_ = std::max(largest_gradient_, std::min(grad_norm, clip));
  const double rate = learning_rate_at(options_, steps);
  const double step_size = rate / (1 - std::pow(options_.adam_beta1, static_cast<double>(steps + 1)));
  const auto after = [&](double weight) {
    return weight * std::max(1.0, rate * options_.weight_decay - 1) +
           step_size * std::max(1.0, largest_direction(options_, largest_gradient_));
  };
  if (after(bound_) >= limit_) bound_ = largest_weight();
  if (!(after(bound_) < limit_)) {
    throw NotFinite("step {} could make weights infinite at a learning_rate of {:g}, and is not taken", steps + 1,
                    rate);
  }
  bound_ = after(bound_);
}

}  // namespace noria::run
