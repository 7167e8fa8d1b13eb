#pragma once

#include <array>
#include <deque>
#include <map>

#include "noria/sync/run_writer.h"

namespace noria {

// Rank 0's second job in a sharded run. A rank that has uploaded its part of a version puts a receipt beside it, which
// is a manifest of that part alone. This waits for them all in the background, and writes the version's manifest.
// The first failure stops it, and every later call throws that failure.
class PartCollector {
 public:
  // `head` is the version that the first delta follows. The model's files go into every anchor.
  PartCollector(std::shared_ptr<Bucket> bucket, RunWriter& writer, std::uint32_t ranks, std::optional<VersionId> head,
                std::shared_ptr<const Files> model_files, const PublisherOptions& options);

  // Takes rank 0's own receipt, in the order of the versions. Any thread may call these.
  void add(Manifest receipt);
  void wait_idle();
  void check_healthy();

 private:
  struct Pending {
    // By rank.
    std::vector<std::optional<Manifest>> receipts;
    std::optional<Seconds> since{};
  };

  Seconds step();
  Seconds advance(Pending& pending);
  void publish(const Pending& pending);

  const std::shared_ptr<Bucket> bucket_;
  RunWriter& writer_;
  const std::uint32_t ranks_;
  const std::shared_ptr<const Files> model_files_;
  const Seconds timeout_;
  Scheduler& scheduler_;

  // The task's.
  std::optional<VersionId> head_;
  // Of the versions since the last anchor.
  std::map<Version, VersionId> parents_;

  std::mutex mutex_;
  std::condition_variable changed_;
  // Versions, and anchors of versions that a delta publishes. Only the task removes one.
  std::array<std::deque<Pending>, 2> lanes_;
  std::exception_ptr failure_;
  std::unique_ptr<Scheduler::Task> task_;
};

}  // namespace noria
