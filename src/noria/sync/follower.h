#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "noria/base/types.h"
#include "noria/store/bucket.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/hash.h"
#include "noria/weights/patch.h"

namespace noria {

class Scheduler;

// A verified PEFT folder. Its name stands for these weights alone, and is valid as an adapter name in vLLM.
struct AdapterUpdate {
  std::string name;
  Version version = 0;
  Files files;
};

// A version of the full weights that is decoded and verified, and waits to be written to them.
struct WeightUpdate {
  std::string name;
  Version version = 0;
  Hash weights_hash;
  // What was fetched from the bucket for it.
  std::uint64_t bytes = 0;
  Patch patch;
};

// What a follower feeds. Callbacks run on the follower's thread, one at a time. If one throws, the failure is logged
// and shown in the status, the old version stays current, and the follower tries again later.
struct FollowerTarget {
  // Versions rise, and skip ahead when the replica is behind. Version 0 has no adapter and no call.
  std::function<void(AdapterUpdate)> on_adapter;

  // The live weights, which must outlive the follower and change only through it. Its thread reads them at any time
  // outside on_weights.
  std::vector<MutableTensorView> weights;
  // The base model's local folder, if there is one: a way back for weights that match no version in the bucket.
  std::filesystem::path base_folder;
  // Must have patch.commit() called, on any thread, before it returns, and must not move the patch away. A version
  // that equals the live weights, as version 0 usually does, comes with an empty patch.
  std::function<void(WeightUpdate&)> on_weights;
};

struct FollowerOptions {
  // By default the bucket's own.
  std::optional<std::chrono::milliseconds> poll_interval{};
  // Runs the background work in place of a thread, for simulations.
  Scheduler* scheduler = nullptr;
};

struct FollowerStatus {
  // The last version that the target accepted. The name is empty until the first.
  Version version = 0;
  std::string name;
  // Of the live weights, in a run that publishes them.
  std::optional<Hash> weights_hash;
  // The newest version seen in the bucket.
  Version newest = 0;
  std::int64_t failures = 0;
  // Why the follower is behind. Empty once it has caught up.
  std::string error;
  // Whether that error is one that waiting will not cure: another model, run or format.
  bool incompatible = false;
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
  // Says that a version has been published, so that it is fetched without a listing. A false hint does no harm.
  void nudge(Version version);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria
