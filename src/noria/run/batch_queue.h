#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "noria/rollout/batch_source.h"

namespace noria::run {

// Batches that no model has sampled, in the order in which the caller adds them.
class BatchQueue final : public rollout::BatchSource {
 public:
  // Whether add() accepts one more.
  bool has_room() const;
  void add(rollout::Batch batch);
  // Wakes the trainer, which gets no further batch.
  void stop();

  // Adds to the batch's metrics how long it waited.
  std::optional<rollout::Batch> next_batch(std::optional<Seconds> timeout) override;
  void set_version(Version /*version*/) override {}
  bool stopped() const override;

 private:
  static constexpr std::size_t kCapacity = 4;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<rollout::Batch> batches_;
  double waited_s_ = 0;
  bool stopped_ = false;
};

}  // namespace noria::run
