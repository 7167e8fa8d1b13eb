#include "noria/rollout/options.h"

#include <cmath>

#include "noria/base/candidates.h"
#include "noria/base/error.h"

namespace noria::rollout {
namespace {

void at_least(std::string_view name, std::int64_t value, std::int64_t least) {
  if (value < least) throw BadInput("{} must be at least {}, not {}", name, least, value);
}

void positive(std::string_view name, double value) {
  if (!(value > 0) || std::isinf(value)) throw BadInput("{} must be a finite number above 0, not {}", name, value);
}

}  // namespace

void Options::validate() const {
  at_least("num_generations", num_generations, 1);
  at_least("max_completion_length", max_completion_length, 1);
  positive("temperature", temperature);
  if (!(top_p > 0 && top_p <= 1)) throw BadInput("top_p must be above 0 and at most 1, not {}", top_p);
  if (top_k < 0 || top_k > kMaxCandidates) throw BadInput("top_k must be from 0 to {}, not {}", kMaxCandidates, top_k);
  if (!(min_p >= 0 && min_p <= 1)) throw BadInput("min_p must be from 0 to 1, not {}", min_p);
  at_least("route_width", route_width, 0);
  for (const Token token : stop_token_ids) at_least("each of stop_token_ids", token, 0);
  at_least("groups_per_step", groups_per_step, 1);
  at_least("start_step", start_step, 0);
  at_least("max_steps", max_steps, start_step);
  at_least("start_version", start_version, 0);
  at_least("weight_sync_steps", weight_sync_steps, 1);
  at_least("max_staleness", max_staleness, 0);
  if (max_inflight_tasks < 1 && max_inflight_tasks != kSelfTuning)
    throw BadInput("max_inflight_tasks must be at least 1, or -1 to tune itself, not {}", max_inflight_tasks);
  if (queue_maxsize / num_generations < groups_per_step) {
    throw BadInput("queue_maxsize is {}, too small for one step of {} groups of {} samples", queue_maxsize,
                   groups_per_step, num_generations);
  }
  if (scale_rewards != "mean" && scale_rewards != "group" && scale_rewards != "none")
    throw BadInput("scale_rewards \"{}\" is not mean, group or none", scale_rewards);
  at_least("max_retries", max_retries, 0);
  positive("retry_delay", retry_delay.count());
  positive("request_timeout", request_timeout.count());
  positive("server_timeout", server_timeout.count());
  positive("stall_timeout", stall_timeout.count());
  if (version_grace != Seconds::zero()) positive("version_grace", version_grace.count());
}

}  // namespace noria::rollout
