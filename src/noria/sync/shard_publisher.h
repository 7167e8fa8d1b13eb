#pragma once

#include "noria/sync/shard_layout.h"
#include "noria/sync/weight_publisher.h"

namespace noria {

// One trainer rank's publisher in a sharded run. It codes and uploads only what the layout gives to its rank, and rank
// 0 writes a version's manifest once every part is in the bucket. Every rank does
//
//     ShardPublisher publisher(bucket, layout, rank, weights, boxes, options);
//     publisher.start(all_gather(publisher.greeting()));
//
// and then uses it as a WeightPublisher, with the same versions. From there on the ranks meet only in the bucket, so
// nothing can depend on one rank's timing: versions are never merged, and anchors come at a fixed interval.
class ShardPublisher {
 public:
  // Each of the weights has the values of its box, and must outlive this object. Rank 0 claims the bucket, and its run
  // id and anchor interval count. Throws BadInput if the bucket holds another run.
  ShardPublisher(const std::shared_ptr<Bucket>& bucket, ShardLayout layout, std::uint32_t rank,
                 const std::vector<MutableTensorView>& weights, Boxes boxes, const WeightPublisherOptions& options);
  // Breaks off an upload to the network and drops what waits, so call flush() first.
  ~ShardPublisher();

  std::string greeting() const;
  // Takes every rank's greeting, in order, and starts to publish as WeightPublisher's constructor does.
  void start(const std::vector<std::string>& greetings);

  void begin_writes();
  void write(std::size_t tensor, std::size_t first, Bytes values);
  void write_at(std::size_t tensor, std::span<const std::int64_t> positions, Bytes values);
  // Returns the version's name. It waits for the bucket only if 8 versions, or 2 anchors, are on their way there.
  std::string publish(Version version, std::optional<std::int64_t> step = {});
  // Of this rank's part of the last version handed over.
  EncodedVersion encoded();
  // Waits until this rank's parts are in the bucket, and on rank 0 until the versions are.
  void flush();
  // The newest version in the bucket. It is -1 before the first, and on every rank but 0.
  Version published() const;
  std::optional<Version> inherited() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria
