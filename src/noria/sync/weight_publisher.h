#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/base/time.h"
#include "noria/base/types.h"
#include "noria/store/bucket.h"
#include "noria/sync/publisher_options.h"
#include "noria/weights/hash.h"
#include "noria/weights/tensor.h"

namespace noria {

struct WeightPublisherOptions : PublisherOptions {
  // The local folder of base_model. Its config and tokenizer files go into every anchor. If it holds exactly the
  // weights that the run starts from, it is version 0 and nothing large is uploaded; otherwise version 0 is an anchor.
  std::filesystem::path base_folder;
  // Versions between anchors. With 0, one comes whenever replaying would cost a newcomer more than fetching it.
  Version anchor_interval = 0;
};
BOOST_DESCRIBE_STRUCT(WeightPublisherOptions, (PublisherOptions), (base_folder, anchor_interval))

struct EncodedVersion {
  Version version = 0;
  std::string name;
  Hash weights_hash;
  // These describe the delta, which covers any versions merged into it. They are 0 for a version without one.
  std::uint64_t changed = 0;
  double density = 0;
  std::uint64_t bytes = 0;
  Seconds encode_time{};
};

// Publishes a model's full weights as deltas, without a copy of the model: every write to the weights goes through
// this object, which remembers the values that it replaces. A trainer's step is
//
//     publisher.begin_writes();
//     publisher.write(...);       // many, in parallel
//     publisher.publish(version); // or only every few steps
//
// Apart from the writes, call it from one thread at a time. A failure in the background is thrown by a later call.
class WeightPublisher {
 public:
  // Claims the bucket and starts to publish the weights as version 0. If the bucket already holds this run, the next
  // version follows its newest one: as a delta if these are its weights, else as an anchor.
  // The weights must outlive this object. Throws BadInput if the bucket holds another run.
  WeightPublisher(const std::shared_ptr<Bucket>& bucket, const std::vector<MutableTensorView>& weights,
                  const WeightPublisherOptions& options);
  // Breaks off an upload to the network and drops what waits, so call flush() first.
  ~WeightPublisher();

  // Waits until the background has read the weights. It never waits for the bucket.
  void begin_writes();
  // Overwrites elements of weights[tensor], from `first` on. Threads may write slices that do not overlap at the same
  // time. Slices of some thousands of elements or more are the cheapest.
  void write(std::size_t tensor, std::size_t first, Bytes values);
  // The same for single elements, at rising positions.
  void write_at(std::size_t tensor, std::span<const std::int64_t> positions, Bytes values);

  // Returns the version's name at once and encodes it in the background. The weights are read-only until
  // begin_writes() returns. Versions must rise. One that still waits for the bucket is merged into the next.
  // `anchor` asks for an anchor too.
  std::string publish(Version version, bool anchor = false);
  // The last version handed over, once it is encoded. Waits as begin_writes() does.
  EncodedVersion encoded();
  // Waits until the last version handed over, and any anchor, is in the bucket and has been read back.
  void flush();
  // The newest version in the bucket, or -1 while an anchor for version 0 is on its way.
  Version published() const;
  // The newest version that an earlier publisher of this run left in the bucket.
  std::optional<Version> inherited() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria
