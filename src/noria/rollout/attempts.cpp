#include "noria/rollout/attempts.h"

#include <algorithm>
#include <cmath>

namespace noria::rollout {
namespace {

constexpr int kMostDoublings = 6;

}  // namespace

bool Attempts::is_open(SampleKey key) const {
  const auto found = samples_.find(key);
  return found != samples_.end() && !waiting_.contains({found->second.due, key});
}

void Attempts::add(SampleKey key) { waiting_.emplace(samples_[key].due, key); }

std::optional<SampleKey> Attempts::open_next(int limit, Seconds now) {
  if (!any_due(now) || std::cmp_greater_equal(open_count(), limit)) return std::nullopt;
  return waiting_.extract(waiting_.begin()).value().second;
}

bool Attempts::retry(SampleKey key, bool counts, Seconds now) {
  State& state = samples_.at(key);
  if (counts && state.failures == options_.max_retries) {
    samples_.erase(key);
    return false;
  }
  state.due = now + options_.retry_delay * std::exp2(std::min(state.failures, kMostDoublings));
  if (counts) ++state.failures;
  waiting_.emplace(state.due, key);
  return true;
}

void Attempts::remove(SampleKey key) {
  if (const auto node = samples_.extract(key)) waiting_.erase({node.mapped().due, key});
}

}  // namespace noria::rollout
