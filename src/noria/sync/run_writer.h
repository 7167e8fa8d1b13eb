#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "noria/sync/catalog.h"
#include "noria/sync/publisher_options.h"

namespace noria {

// All that a publisher does to its bucket: claim it, write versions, and prune them. Any thread may call it.
class RunWriter {
 public:
  // Throws BadInput if the bucket holds another run.
  RunWriter(std::shared_ptr<Bucket> bucket, PublisherOptions options);

  // The newest version that an earlier publisher of this run left.
  const std::optional<VersionId>& inherited() const { return inherited_; }
  // No other publisher, of this run or another, gives the same name.
  std::string name_for(Version version) const;
  // Writes the objects, then the manifest with their sizes and hashes and the run's fields filled in, then prunes.
  void write(Manifest manifest, const std::map<std::string, Bytes>& objects);
  // The newest version in the bucket, or -1.
  Version published() const { return published_; }

 private:
  void claim();
  Version oldest_needed();
  void prune();

  const PublisherOptions options_;
  const std::string tag_ = random_id();
  std::optional<VersionId> inherited_;
  std::atomic<Version> published_ = -1;
  std::mutex pruning_;
  Catalog catalog_;
  Version pruned_below_ = 0;
};

// Throws BadInput unless `version` can be published after `previous`.
void check_next_version(Version version, Version previous);

}  // namespace noria
