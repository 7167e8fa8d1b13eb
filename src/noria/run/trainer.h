#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "noria/run/learner.h"
#include "noria/sync/adapter_publisher.h"
#include "noria/sync/weight_publisher.h"

namespace noria::run {

// A learner, and the ways in which its weights leave it: as versions in a bucket, as folders and as checkpoints.
// The learner must outlive it. For one thread at a time, except where noted.
class Trainer {
 public:
  Trainer(Learner& learner, std::filesystem::path base_folder);

  Learner& learner() const { return learner_; }
  Shards* shards() const { return shards_; }
  std::int64_t steps() const { return learner_.steps(); }

  // The learner's, with their times.
  metrics::Record compute_gradients(std::span<const rollout::Group> groups, const std::function<void()>& between = {});
  metrics::Record update();

  // Writes a folder that PEFT or transformers loads.
  void save(const std::filesystem::path& folder);
  // The same with the optimizer's moments, in a folder that appears only when it is whole.
  void save_checkpoint(const std::filesystem::path& folder);
  // The learner's state as safetensors. Another thread may call it during anything but update().
  void write_state(const ByteSink& sink);
  // Continues from what write_state() wrote. It comes before connect().
  void restore(const Safetensors& state);

  // Claims the bucket. It comes before the first update, and before publish() and flush().
  void connect(const std::shared_ptr<Bucket>& bucket, WeightPublisherOptions options);
  // Hands the current weights to the background.
  void publish(Version version);
  // The size of the version last handed over. It may wait for the encoder, and so is best called from another thread,
  // during the forward and backward pass.
  metrics::Record published_size();
  // Waits until the last version is in the bucket.
  void flush();
  // Stops publishing. A version that is not in the bucket yet may never get there.
  void disconnect();

 private:
  Learner& learner_;
  Shards* shards_;
  std::filesystem::path base_folder_;
  std::optional<AdapterPublisher> adapters_;
  std::optional<WeightPublisher> deltas_;
  double adapter_bytes_ = 0;
};

}  // namespace noria::run
