#pragma once

#include <string>
#include <vector>

#include "noria/metrics/record.h"
#include "noria/resume/state_parts.h"
#include "noria/sync/weight_publisher.h"

namespace noria::run {

// The ranks of a learner that spreads the full weights over them. Each publishes and saves what it holds, so nothing is
// gathered. A call returns when every rank has done its share, and throws if one has failed or died.
class Shards {
 public:
  virtual ~Shards() = default;

  // As Trainer's methods of these names. Every rank opens the bucket, and rank 0 calls the options' callbacks.
  virtual void connect(const std::string& bucket_url, const WeightPublisherOptions& options) = 0;
  virtual void publish(Version version) = 0;
  virtual metrics::Record published_size() = 0;
  virtual void flush() = 0;
  virtual void disconnect() = 0;

  // After connect(). Another thread may call it during anything but an update, and upload the parts at any time.
  virtual resume::HeldParts copy_state() = 0;
  // Continues from parts that any number of ranks have stored. After NotFound or Corrupt the state is undefined until
  // another has been restored.
  virtual void restore(std::int64_t steps, const std::string& bucket_url, const std::string& folder,
                       const std::vector<ObjectRef>& parts) = 0;
};

}  // namespace noria::run
