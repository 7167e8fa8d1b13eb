#pragma once

#include <atomic>
#include <memory>

#include "noria/base/random_id.h"
#include "noria/sync/janitor.h"
#include "noria/weights/checkpoint.h"

namespace noria {

// All that a publisher does to its bucket: claim it, write versions, and have them looked after. Any thread may call
// it.
class RunWriter {
 public:
  // Throws BadInput if the bucket holds another run. `on_damage` is the janitor's.
  RunWriter(const std::shared_ptr<Bucket>& bucket, PublisherOptions options, std::function<void()> on_damage = {});

  // The newest readable version that an earlier publisher of this run left.
  const std::optional<VersionId>& inherited() const { return inherited_; }
  // Its layout, if it is sharded.
  const std::optional<Hash>& inherited_layout() const { return inherited_layout_; }
  const std::string& tag() const { return tag_; }
  // No other publisher, of this run or another, gives the same name.
  std::string name_for(Version version) const { return version_name(version, tag_); }
  // Writes the objects, then the manifest with their sizes and hashes and the run's fields filled in. Objects that the
  // manifest lists already must be in the bucket. Writing a version again replaces what is damaged of it.
  void write(Manifest manifest, Contents contents);
  // The newest version in the bucket, or -1.
  Version published() const { return published_; }
  // Waits until what has been written has been read back, and the bucket pruned.
  void wait_until_tidy() { janitor_.wait_idle(); }

  // Calls off requests to the network and all later ones, when it is destroyed. Declared after the workers that write,
  // it keeps them from hanging in their destructors, and the janitor from calling them once they are gone.
  class Closer {
   public:
    explicit Closer(RunWriter& writer) : writer_(writer) {}
    Closer(const Closer&) = delete;
    Closer& operator=(const Closer&) = delete;
    ~Closer() {
      writer_.stop_.request_stop();
      writer_.janitor_.stop();
    }

   private:
    RunWriter& writer_;
  };

 private:
  void claim();
  bool create(const std::string& key, Bytes content, bool is_own);

  const PublisherOptions options_;
  const std::string tag_ = random_id();
  std::stop_source stop_;
  const std::shared_ptr<Bucket> bucket_;
  std::optional<VersionId> inherited_;
  std::optional<Hash> inherited_layout_;
  std::atomic<Version> published_ = -1;
  Janitor janitor_;
};

Contents contents_of(const std::shared_ptr<const Files>& files);

// Throws BadInput unless `version` can be published after `previous`.
void check_next_version(Version version, Version previous);

}  // namespace noria
