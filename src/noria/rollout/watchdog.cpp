#include "noria/rollout/watchdog.h"

#include <algorithm>

#include "noria/base/error.h"

namespace noria::rollout {

void Watchdog::record(SampleKey key, const Outcome& outcome, Seconds now) {
  if (outcome.kind == Outcome::Kind::kComplete) return failing_.clear();
  if (failing_.empty()) failing_since_ = now;
  const auto widespread = [&] { return std::ssize(failing_) > options_.num_generations; };
  if (!widespread()) failing_.insert(key);
  if (widespread() && now - failing_since_ >= options_.server_timeout) {
    throw Error("no request to {} has succeeded for {:g} s: {}", options_.url, options_.server_timeout.count(),
                outcome.cause);
  }
}

void Watchdog::await_version(Version needed, const std::optional<Target>& offered, const ServedVersions& served,
                             Seconds now) {
  if (offered && (offered->version >= needed || offered->version > newest_offered_)) {
    newest_offered_ = offered->version;
    return unserved_since_.reset();
  }
  if (!unserved_since_) unserved_since_ = now;
  if (now - *unserved_since_ >= options_.server_timeout) {
    throw Error("{} has not served version {} within {:g} s: {}", options_.url, std::max(needed, newest_offered_),
                options_.server_timeout.count(), served.describe());
  }
}

}  // namespace noria::rollout
