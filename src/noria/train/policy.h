#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "noria/metrics/record.h"
#include "noria/model/adapter.h"
#include "noria/store/bucket.h"
#include "noria/sync/weight_publisher.h"
#include "noria/train/ranks.h"
#include "noria/train/trainables.h"

namespace noria::train {

// The part of the model that is trained, and the way its versions reach a bucket. The model must outlive it.
class Policy {
 public:
  virtual ~Policy() = default;

  // Null if the model's own weights are trained.
  virtual const model::Adapter* adapter() const = 0;
  virtual const Trainables& trainables() const = 0;
  // Waits until the weights may change, and throws if an earlier version could not be published. It comes before the
  // other ranks are told of an update, so that such a failure leaves them ready to give their share of a checkpoint.
  virtual void prepare_update() = 0;
  // Makes the optimizer's last update visible to the forward pass. Every rank calls it; the rest is for rank 0 alone.
  virtual void apply_update() = 0;
  // Writes a folder that PEFT or transformers loads.
  virtual void save(const std::filesystem::path& folder) const = 0;

  // Claims the bucket. It comes before the first update, and before publish() and flush().
  virtual void connect(std::shared_ptr<Bucket> bucket, WeightPublisherOptions options) = 0;
  // Hands the current weights to the background.
  virtual void publish(Version version) = 0;
  // The size of the version last handed over. It may wait for the encoder, and so is best called from another thread,
  // during the forward and backward pass.
  virtual metrics::Record published_size() = 0;
  // Waits until the last version is in the bucket.
  virtual void flush() = 0;
  // Stops publishing. A version that is not in the bucket yet may never get there.
  virtual void disconnect() = 0;
};

std::unique_ptr<Policy> lora_policy(const model::Model& model, model::Adapter adapter, std::string model_name);
std::unique_ptr<Policy> full_policy(model::Model& model, std::filesystem::path base_folder, Ranks& ranks);

}  // namespace noria::train
