#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "noria/base/types.h"
#include "noria/store/bucket.h"
#include "noria/weights/checkpoint.h"

namespace noria {

// A verified PEFT folder. Its name stands for these weights alone, and is valid as an adapter name in vLLM.
struct AdapterUpdate {
  std::string name;
  Version version = 0;
  Files files;
};

// What a follower feeds. Callbacks run on the follower's thread, one at a time. If one throws, the failure is logged
// and shown in the status, the old version stays current, and the follower tries again later.
struct FollowerTarget {
  // Versions rise, and skip ahead when the replica is behind. Version 0 has no adapter and no call.
  std::function<void(AdapterUpdate)> on_adapter;
};

struct FollowerOptions {
  std::chrono::milliseconds poll_interval{20};
};

struct FollowerStatus {
  // The last version that the target accepted. The name is empty until the first.
  Version version = 0;
  std::string name;
  // The newest version seen in the bucket.
  Version newest = 0;
  std::int64_t failures = 0;
  // Why the follower is behind. Empty once it has caught up.
  std::string error;
};

// Keeps a replica on the newest version of a bucket, which may still be empty, from a background thread.
class Follower {
 public:
  Follower(std::shared_ptr<Bucket> bucket, FollowerTarget target, FollowerOptions options = {});
  // Waits for a callback in progress, so make a blocked one return or throw first.
  ~Follower();

  // Any thread may call these, a callback included.
  FollowerStatus status() const;
  // Polls now, ahead of the interval.
  void nudge();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria
