#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/base/time.h"
#include "noria/resume/checkpoint_writer.h"
#include "noria/run/reward_watch.h"
#include "noria/sync/weight_publisher.h"

namespace noria::run {

class Nudger;
class Trainer;

// As resume::read_newest_checkpoint(). If both the checkpoint and the trainer are sharded, each rank fetches and
// restores its own rows here and now, and the result has no state.
std::optional<resume::Snapshot> read_checkpoint_for(Trainer& trainer,
                                                    const std::vector<std::shared_ptr<Bucket>>& buckets,
                                                    std::optional<std::int64_t> step);

// The run as the trainer that holds its lease has it: where that took over, how far it has come, and its checkpoints.
// The trainer must outlive it. For one thread at a time, except where noted.
class RunState {
 public:
  // Restores the checkpoint, if any, and connects the trainer to the lease's bucket. When it returns, the trainer's
  // weights are the bucket's newest version. `starts_from_base` is false for a run that continues an adapter.
  RunState(Trainer& trainer, std::shared_ptr<resume::Lease> lease, const resume::Snapshot* checkpoint,
           WeightPublisherOptions publishing, resume::CheckpointOptions checkpointing, bool starts_from_base = true);
  ~RunState();

  Trainer& trainer() const { return trainer_; }
  resume::Lease& lease() const { return *lease_; }
  Version version() const { return version_; }
  // For the weights as they are now.
  Version next_version();
  // Training time since the run began, without the time between trainers.
  double elapsed_s() const { return inherited_s_ + (clock_ ? clock_->seconds() : 0); }
  // Starts the clock, and from now on tells this router, if there is one, of each new version.
  void begin(const std::string& router_url, const std::string& api_key);

  // Uses up the batch's prompts, and takes its rewards as evidence on the weights that sampled it.
  void record_step(const rollout::Batch& batch);
  // Any thread may call these two.
  void consume_prompt(std::int64_t prompt);
  resume::PromptLedger prompts() const;

  // Waits until the last version is in the bucket. `heartbeat` may throw to give up, so that a checkpoint need not wait
  // for a long upload. After that the trainer must not publish or update again.
  void flush(const std::function<void()>& heartbeat);

  void checkpoint_if_due();
  // Call it before the optimizer's next update.
  void wait_for_checkpoint_copy();
  // As CheckpointWriter::save.
  void checkpoint_now(Bucket& fallback);
  std::int64_t saved_step() const;

  // Waits for a checkpoint's upload or a flush in progress, and stops the background threads. Nothing is published or
  // saved afterwards.
  void close();

 private:
  class VersionSteps;

  resume::Progress progress() const;
  ByteSource state() const;

  Trainer& trainer_;
  std::shared_ptr<resume::Lease> lease_;
  std::shared_ptr<Nudger> nudger_;
  std::shared_ptr<VersionSteps> version_steps_;
  std::optional<resume::CheckpointWriter> writer_;
  Version version_;
  double inherited_s_ = 0;
  std::optional<Stopwatch> clock_;
  RewardWatch rewards_;
  std::int64_t sound_step_ = 0;
  mutable std::mutex mutex_;
  resume::PromptLedger prompts_;
  std::future<void> flushing_;
};

}  // namespace noria::run
