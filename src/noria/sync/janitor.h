#pragma once

#include <deque>
#include <map>

#include "noria/base/mapping.h"
#include "noria/sync/pruner.h"
#include "noria/sync/publisher_options.h"
#include "noria/sync/scheduler.h"

namespace noria {

// The content of a manifest's objects, by file name.
using Contents = std::map<std::string, Mapping<Bytes>>;

// Looks after what a publisher has written, in the background, where it holds up no later version. It reads each
// version back, writes again what is damaged, and prunes. When versions stop coming, which is how replicas that are
// stuck look to a trainer, it checks that the newest can still be had. Its failures are logged, never thrown.
class Janitor {
 public:
  // `on_damage` is called in the background when it takes a new anchor to reach the newest version.
  Janitor(std::shared_ptr<Bucket> bucket, const PublisherOptions& options, std::function<void()> on_damage);

  // Any thread may call these. The contents are held until they have been read back.
  void add(Manifest manifest, Contents contents);
  void wait_idle();
  void stop() { task_->stop(); }

 private:
  struct Written {
    Manifest manifest;
    // Absent if it is not to be read back after all.
    std::optional<Contents> contents;
  };

  Seconds step();
  void look_after(const Written& written);
  bool read_back(const Written& written);
  void audit();
  bool mend(const Written& written);
  bool is_reachable(VersionId id);

  const std::shared_ptr<Bucket> bucket_;
  const PublisherOptions options_;
  const std::function<void()> on_damage_;
  Scheduler& scheduler_;

  // The task's.
  Pruner pruner_;
  // With its contents, unless they are the full weights or a delta of them.
  std::optional<Written> newest_;
  // Sharded versions that have not read back sound. No anchor can be asked for in their place.
  std::deque<Written> doubtful_;
  Seconds newest_at_;
  Seconds audit_pause_{};
  Seconds audit_at_ = kNever;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Written> waiting_;
  std::size_t unfinished_ = 0;
  std::unique_ptr<Scheduler::Task> task_;
};

}  // namespace noria
