#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <stop_token>
#include <string>

#include "noria/base/types.h"
#include "noria/store/bucket.h"

namespace noria::resume {

struct LeaseRequest {
  // Whether a run that is already in the bucket may be taken over.
  bool resume = false;
  // If not empty, the run that the bucket must hold.
  std::string run_id{};
  // What every trainer of the run must agree on, by the name that an error gives.
  std::map<std::string, std::string> identity{};
  int max_staleness = 0;
  // The names in `identity` that are allowed to differ this once.
  std::set<std::string> may_change{};
  // What later trainers are to go on with where they are told nothing else. Only a run's first are recorded.
  std::map<std::string, std::string> settings{};
  // Waits for a mount that lags. By default the thread sleeps.
  std::function<void(Seconds)> pause{};
};

// The right to write a run. Each trainer creates the next numbered record in the bucket, and has lost the run once
// there is a later one. Nothing expires, so no clock is involved. Any thread may call it.
class Lease {
 public:
  // Throws the BadInput that the constructor would, without disturbing a trainer that is running.
  static void check_request(Bucket& bucket, const LeaseRequest& request);

  // The recorded settings. Nothing if the bucket holds no run that a trainer could take over.
  static std::optional<std::map<std::string, std::string>> settings_of(Bucket& bucket);

  // On a mount that lags, it waits until every other machine has seen its record, and it has seen what they wrote.
  Lease(const std::shared_ptr<Bucket>& bucket, const LeaseRequest& request);

  // Its calls end with give_up().
  const std::shared_ptr<Bucket>& bucket() const { return bucket_; }
  const std::string& run_id() const { return run_id_; }
  // 1 for the run's first trainer.
  std::int64_t generation() const { return generation_; }
  // The version that this trainer starts at: 0 in a bucket without versions. Otherwise it is past any manifest that an
  // earlier trainer may still be writing, and too far past all of theirs for a sample of one to be trained on.
  Version first_version() const { return first_version_; }

  // Asks the bucket, and throws Error if another trainer has taken over.
  void check();
  // The same, but it throws Retryable if a bucket on the network has not answered by then.
  void check_within(Seconds patience);
  // Calls off every request through bucket(), and all later ones, so that no other waits for a bucket that is dead.
  void give_up() { stop_.request_stop(); }
  // Whether check() has found that.
  bool lost() const { return lost_; }
  // Deletes the run from the bucket if this is its first and only trainer, and returns whether it did.
  bool discard_run();

 private:
  void check_at(Bucket& bucket);

  std::stop_source stop_;
  std::shared_ptr<Bucket> bucket_;
  std::string record_;
  std::string run_id_;
  std::int64_t generation_ = 1;
  Version first_version_ = 0;
  std::atomic<bool> lost_ = false;
  std::atomic<bool> was_read_back_ = false;
};

}  // namespace noria::resume
