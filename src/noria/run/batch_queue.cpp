#include "noria/run/batch_queue.h"

#include <utility>

#include "noria/base/error.h"

namespace noria::run {

bool BatchQueue::has_room() const {
  const std::lock_guard lock(mutex_);
  return batches_.size() < kCapacity;
}

void BatchQueue::add(rollout::Batch batch) {
  const std::lock_guard lock(mutex_);
  if (batches_.size() == kCapacity) throw Error("the queue has no room for another batch");
  batches_.push_back(std::move(batch));
  changed_.notify_all();
}

void BatchQueue::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

std::optional<rollout::Batch> BatchQueue::next_batch(std::optional<Seconds> timeout) {
  const Stopwatch waiting;
  std::unique_lock lock(mutex_);
  const auto is_over = [this] { return stopped_ || !batches_.empty(); };
  if (timeout) {
    changed_.wait_for(lock, *timeout, is_over);
  } else {
    changed_.wait(lock, is_over);
  }
  waited_s_ += waiting.seconds();
  if (stopped_ || batches_.empty()) return std::nullopt;
  rollout::Batch batch = std::move(batches_.front());
  batches_.pop_front();
  batch.metrics["perf/rollout_wait_s"] = std::exchange(waited_s_, 0);
  return batch;
}

bool BatchQueue::stopped() const {
  const std::lock_guard lock(mutex_);
  return stopped_;
}

}  // namespace noria::run
