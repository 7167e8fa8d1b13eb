#pragma once

#include <condition_variable>
#include <mutex>

#include "noria/base/error.h"
#include "noria/base/time.h"
#include "noria/sync/follower.h"

namespace noria {

// Passes a staged update from a follower's thread to the thread that decides when the weights may change.
class UpdateSlot {
 public:
  // A follower's on_weights. Returns when the update has been used, and throws when the slot is closed.
  void offer(WeightUpdate& update) {
    std::unique_lock lock(mutex_);
    offered_ = &update;
    changed_.notify_all();
    changed_.wait(lock, [&] { return offered_ == nullptr || closed_; });
    if (offered_ == nullptr) return;
    offered_ = nullptr;
    throw Error("the replica is stopping");
  }

  // Calls `use` with the update, if one is offered within the time.
  template <class Use>
  void take(Seconds patience, const Use& use) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [&] { return offered_ != nullptr; })) return;
    use(*offered_);
    offered_ = nullptr;
    changed_.notify_all();
  }

  // Call it before destroying the follower.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  WeightUpdate* offered_ = nullptr;
  bool closed_ = false;
};

}  // namespace noria
