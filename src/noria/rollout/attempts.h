#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "noria/rollout/options.h"
#include "noria/rollout/types.h"

namespace noria::rollout {

struct SampleKey {
  GroupId group = 0;
  int index = 0;
  int call = 0;  // Which of an episode's requests it is.

  auto operator<=>(const SampleKey&) const = default;
};

// The samples that still need a completion: at most `limit` open, and each retried up to max_retries times.
class Attempts {
 public:
  explicit Attempts(const Options& options) : options_(options) {}

  // A sample that waits to be retried keeps its slot, so that an outage does not burn through the prompts.
  bool has_room(int limit) const { return std::cmp_less(samples_.size(), limit); }
  bool any_due(Seconds now) const { return !waiting_.empty() && waiting_.begin()->first <= now; }
  bool empty() const { return samples_.empty(); }
  std::size_t open_count() const { return samples_.size() - waiting_.size(); }
  bool is_open(SampleKey key) const;

  void add(SampleKey key);
  // The sample to request now, which then counts as open.
  std::optional<SampleKey> open_next(int limit, Seconds now);
  // For an open sample whose request failed. False, and the sample is removed, if it has no retry left. Only a
  // failure that `counts` uses one up.
  bool retry(SampleKey key, bool counts, Seconds now);
  void remove(SampleKey key);

 private:
  struct State {
    int failures = 0;
    Seconds due = Seconds::min();
  };

  const Options& options_;
  std::map<SampleKey, State> samples_;
  std::set<std::pair<Seconds, SampleKey>> waiting_;
};

}  // namespace noria::rollout
