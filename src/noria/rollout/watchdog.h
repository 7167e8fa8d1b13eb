#pragma once

#include <optional>
#include <set>

#include "noria/rollout/completion.h"
#include "noria/rollout/served_versions.h"

namespace noria::rollout {

// Ends a wait on the server that has lasted server_timeout, by throwing an Error that names the cause.
class Watchdog {
 public:
  explicit Watchdog(const Options& options) : options_(options) {}

  // A few samples that keep failing while all else waits for them are no outage: they run out of retries and the run
  // goes on. An outage takes more failing samples than one group has.
  void record(SampleKey key, const Outcome& outcome, Seconds now);

  // `needed` is the oldest version of use, and `offered` the one on offer. The wait starts again whenever that
  // advances.
  void await_version(Version needed, const std::optional<Target>& offered, const ServedVersions& served, Seconds now);

 private:
  const Options& options_;
  std::set<SampleKey> failing_;  // Since the last success.
  Seconds failing_since_{};
  std::optional<Seconds> unserved_since_;
  Version newest_offered_ = -1;
};

}  // namespace noria::rollout
