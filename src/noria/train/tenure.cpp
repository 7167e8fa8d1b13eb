#include "noria/train/tenure.h"

#include "noria/train/nudger.h"
#include "noria/train/trainer.h"

namespace noria::train {

Tenure::Tenure(Trainer& trainer, std::shared_ptr<resume::Lease> lease, const resume::Snapshot* checkpoint,
               WeightPublisherOptions publishing, resume::CheckpointOptions checkpointing)
    : trainer_(trainer),
      lease_(std::move(lease)),
      nudger_(std::make_shared<Nudger>()),
      writer_(std::in_place, lease_, std::move(checkpointing)),
      version_(lease_->first_version()) {
  if (checkpoint) {
    trainer_.restore(Safetensors::parse(checkpoint->files.at(resume::kStateFile).bytes, "the checkpoint's state"));
    inherited_s_ = checkpoint->progress.elapsed_s;
    prompts_ = checkpoint->progress.prompts;
    if (version_ <= checkpoint->progress.version) {
      throw Retryable("{} does not list the versions that its checkpoint follows; if it is a mount, try again later",
                      lease_->bucket()->url());
    }
  }
  publishing.run_id = lease_->run_id();
  publishing.check_ownership = [lease = lease_] { lease->check(); };
  publishing.on_published = [nudger = nudger_](Version version) { nudger->nudge(version); };
  trainer_.policy().connect(lease_->bucket(), std::move(publishing));
  if (version_ == 0) return;
  trainer_.policy().publish(version_);
  trainer_.policy().flush();
}

Tenure::~Tenure() = default;

void Tenure::begin(const std::string& router_url, const std::string& api_key) {
  nudger_->aim(router_url, api_key);
  clock_.emplace();
}

void Tenure::consume_prompt(std::int64_t prompt) {
  const std::lock_guard lock(mutex_);
  prompts_.consume(prompt);
}

resume::PromptLedger Tenure::prompts() const {
  const std::lock_guard lock(mutex_);
  return prompts_;
}

resume::Progress Tenure::progress() const { return {trainer_.steps(), version_, elapsed_s(), prompts()}; }

ByteSource Tenure::state() const {
  return [&trainer = trainer_](const ByteSink& sink) { trainer.write_state(sink); };
}

void Tenure::flush(const std::function<void()>& heartbeat) {
  flushing_ = std::async(std::launch::async, &Policy::flush, &trainer_.policy());
  while (flushing_.wait_for(Seconds(0.1)) != std::future_status::ready) heartbeat();
  flushing_.get();
}

void Tenure::checkpoint_if_due() {
  if (writer_.value().is_due(trainer_.steps())) writer_->start(progress(), state());
}

void Tenure::wait_for_checkpoint_copy() { writer_.value().wait_for_copy(); }

void Tenure::checkpoint_now(Bucket& fallback) { writer_.value().save(progress(), state(), fallback); }

std::int64_t Tenure::saved_step() const { return writer_.value().saved_step(); }

void Tenure::close() {
  writer_.reset();
  if (flushing_.valid()) flushing_.wait();
  trainer_.policy().disconnect();
}

}  // namespace noria::train
