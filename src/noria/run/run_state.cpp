#include "noria/run/run_state.h"

#include <algorithm>

#include "noria/run/nudger.h"
#include "noria/run/shards.h"
#include "noria/run/trainer.h"

namespace noria::run {
namespace {

resume::PartSource part_source(Shards* shards) {
  if (shards == nullptr) return {};
  return [shards] { return shards->copy_state(); };
}

}  // namespace

std::optional<resume::Snapshot> read_checkpoint_for(Trainer& trainer,
                                                    const std::vector<std::shared_ptr<Bucket>>& buckets,
                                                    std::optional<std::int64_t> step) {
  resume::PartLoader load_parts;
  if (Shards* const shards = trainer.shards()) {
    load_parts = [shards](const resume::Snapshot& found) {
      shards->restore(found.progress.step, found.bucket->url(), found.id.folder(), found.state_files);
    };
  }
  return resume::read_newest_checkpoint(buckets, true, step, load_parts);
}

// The step of each recent version. Any thread may call it.
class RunState::VersionSteps {
 public:
  void add(Version version, std::int64_t step) {
    // Far more than a sample's staleness, or a slow upload, can span.
    constexpr std::size_t kRemembered = 4096;
    const std::lock_guard lock(mutex_);
    steps_[version] = step;
    if (steps_.size() > kRemembered) steps_.erase(steps_.begin());
  }

  std::optional<std::int64_t> step_of(Version version) const {
    const std::lock_guard lock(mutex_);
    const auto found = steps_.find(version);
    return found == steps_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  mutable std::mutex mutex_;
  std::map<Version, std::int64_t> steps_;
};

RunState::RunState(Trainer& trainer, std::shared_ptr<resume::Lease> lease, const resume::Snapshot* checkpoint,
                   WeightPublisherOptions publishing, resume::CheckpointOptions checkpointing, bool starts_from_base)
    : trainer_(trainer),
      lease_(std::move(lease)),
      nudger_(std::make_shared<Nudger>()),
      version_steps_(std::make_shared<VersionSteps>()),
      writer_(std::in_place, lease_, std::move(checkpointing), checkpoint, part_source(trainer.shards())),
      version_(std::max<Version>(lease_->first_version(), starts_from_base ? 0 : 1)) {
  if (checkpoint) {
    const resume::Progress& progress = checkpoint->progress;
    const bool is_restored = checkpoint->state.bytes.empty() && trainer_.steps() == progress.step;
    if (!is_restored) trainer_.restore(Safetensors::parse(checkpoint->state.bytes, "the checkpoint's state"));
    inherited_s_ = progress.elapsed_s;
    prompts_ = progress.prompts;
    rewards_ = RewardWatch(progress.peak_reward);
    sound_step_ = progress.sound_step.value_or(0);
    if (version_ <= progress.version) {
      throw Retryable("{} does not list the versions that its checkpoint follows; if it is a mount, try again later",
                      lease_->bucket()->url());
    }
  }
  version_steps_->add(version_, trainer_.steps());
  publishing.step_of = [steps = version_steps_](Version version) { return steps->step_of(version); };
  publishing.run_id = lease_->run_id();
  publishing.check_ownership = [lease = lease_] { lease->check(); };
  publishing.on_published = [nudger = nudger_](Version version) { nudger->nudge(version); };
  trainer_.connect(lease_->bucket(), std::move(publishing));
  if (version_ == 0) return;
  trainer_.publish(version_);
  trainer_.flush();
}

RunState::~RunState() = default;

void RunState::begin(const std::string& router_url, const std::string& api_key) {
  if (!router_url.empty()) nudger_->aim(router_url, api_key);
  clock_.emplace();
}

Version RunState::next_version() {
  version_steps_->add(++version_, trainer_.steps());
  return version_;
}

void RunState::record_step(const rollout::Batch& batch) {
  Version oldest = version_;
  for (const rollout::Group& group : batch.groups) {
    consume_prompt(group.prompt_id);
    for (const rollout::Sample& sample : group.samples) {
      for (const Version version : sample.versions) oldest = std::min(oldest, version);
    }
  }
  for (const std::int64_t prompt : batch.failed_prompts) consume_prompt(prompt);
  if (!rewards_.holds_up(batch.groups)) return;
  // Masked samples have no versions, and none can come from the weights that this very step has made.
  const std::int64_t sampler_step = std::min(version_steps_->step_of(oldest).value_or(0), trainer_.steps() - 1);
  sound_step_ = std::max(sound_step_, sampler_step);
}

void RunState::consume_prompt(std::int64_t prompt) {
  const std::lock_guard lock(mutex_);
  prompts_.consume(prompt);
}

resume::PromptLedger RunState::prompts() const {
  const std::lock_guard lock(mutex_);
  return prompts_;
}

resume::Progress RunState::progress() const {
  return {trainer_.steps(), version_, elapsed_s(), prompts(), rewards_.peak(), sound_step_};
}

ByteSource RunState::state() const {
  return [&trainer = trainer_](const ByteSink& sink) { trainer.write_state(sink); };
}

void RunState::flush(const std::function<void()>& heartbeat) {
  flushing_ = std::async(std::launch::async, &Trainer::flush, &trainer_);
  while (flushing_.wait_for(Seconds(0.1)) != std::future_status::ready) heartbeat();
  flushing_.get();
}

void RunState::checkpoint_if_due() {
  if (writer_.value().is_due(trainer_.steps())) writer_->start(progress(), state());
}

void RunState::wait_for_checkpoint_copy() { writer_.value().wait_for_copy(); }

void RunState::checkpoint_now(Bucket& fallback) { writer_.value().save(progress(), state(), fallback); }

std::int64_t RunState::saved_step() const { return writer_.value().saved_step(); }

void RunState::close() {
  writer_.reset();
  if (flushing_.valid()) flushing_.wait();
  trainer_.disconnect();
}

}  // namespace noria::run
