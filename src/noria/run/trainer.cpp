#include "noria/run/trainer.h"

#include <charconv>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/base/time.h"
#include "noria/run/shards.h"

namespace noria::run {
namespace {

class PublishingWriter final : public WeightWriter {
 public:
  explicit PublishingWriter(WeightPublisher& publisher) : publisher_(publisher) { publisher.begin_writes(); }

  void write(std::size_t tensor, std::size_t first, Bytes values) override { publisher_.write(tensor, first, values); }
  void write_at(std::size_t tensor, std::span<const std::int64_t> positions, Bytes values) override {
    publisher_.write_at(tensor, positions, values);
  }

 private:
  WeightPublisher& publisher_;
};

}  // namespace

Trainer::Trainer(Learner& learner, std::filesystem::path base_folder)
    : learner_(learner), shards_(learner.shards()), base_folder_(std::move(base_folder)) {}

metrics::Record Trainer::compute_gradients(std::span<const rollout::Group> groups,
                                           const std::function<void()>& between) {
  const Stopwatch whole;
  metrics::Record record = learner_.compute_gradients(groups, between ? between : [] {});
  record["perf/fwd_bwd_s"] = whole.seconds();
  return record;
}

metrics::Record Trainer::update() {
  const Stopwatch whole;
  // A publisher that has failed throws here, before any rank has begun, which leaves them ready for a checkpoint.
  std::optional<PublishingWriter> writer;
  if (deltas_) writer.emplace(*deltas_);
  metrics::Record record = learner_.update(writer ? &*writer : nullptr);
  record["perf/optimizer_s"] = whole.seconds();
  return record;
}

void Trainer::save(const std::filesystem::path& folder) {
  const bool adapter = learner_.trains_adapter();
  if (!adapter) save_safetensors(read_only(learner_.weights()), {{"format", "pt"}}, folder / kWeightsFile);
  for (const auto& [name, content] : adapter ? learner_.adapter_files() : read_model_files(base_folder_)) {
    write_file(folder / name, content);
  }
}

void Trainer::save_checkpoint(const std::filesystem::path& folder) {
  LearnerState moments = learner_.state();
  std::erase_if(moments.tensors, [](const TensorView& tensor) {
    return !tensor.name.ends_with(".exp_avg") && !tensor.name.ends_with(".exp_avg_sq");
  });
  const auto partial = folder.parent_path() / fmt::format(".{}.partial", folder.filename().string());
  std::filesystem::remove_all(partial);
  save(partial);
  save_safetensors(moments.tensors, resume::state_metadata(steps()), partial / "optimizer.safetensors");
  std::filesystem::remove_all(folder);
  std::filesystem::rename(partial, folder);
}

void Trainer::write_state(const ByteSink& sink) {
  write_safetensors(learner_.state().tensors, resume::state_metadata(steps()), sink);
}

void Trainer::restore(const Safetensors& state) {
  const auto step = state.metadata().find("step");
  std::int64_t steps = -1;
  if (step != state.metadata().end()) {
    std::from_chars(step->second.data(), step->second.data() + step->second.size(), steps);
  }
  if (steps < 0) throw Corrupt("{} does not say its step", state.origin());
  learner_.restore(steps, state.tensors());
}

void Trainer::connect(const std::shared_ptr<Bucket>& bucket, WeightPublisherOptions options) {
  options.base_folder = base_folder_;
  if (learner_.trains_adapter()) {
    adapters_.emplace(bucket, options);
  } else if (shards_ != nullptr) {
    shards_->connect(bucket->url(), options);
  } else {
    deltas_.emplace(bucket, learner_.weights(), options);
  }
}

void Trainer::publish(Version version) {
  if (shards_ != nullptr) return shards_->publish(version);
  if (deltas_) {
    deltas_->publish(version);
    return;
  }
  Files folder = learner_.adapter_files();
  adapter_bytes_ = 0;
  for (const auto& [name, content] : folder) adapter_bytes_ += static_cast<double>(content.size());
  adapters_.value().publish(version, std::move(folder));
}

metrics::Record Trainer::published_size() {
  if (shards_ != nullptr) return shards_->published_size();
  if (!deltas_) return {{"sync/bytes", adapter_bytes_}};
  const EncodedVersion encoded = deltas_->encoded();
  return {{"sync/bytes", static_cast<double>(encoded.bytes)},
          {"sync/changed_weights", static_cast<double>(encoded.changed)},
          {"sync/density", encoded.density}};
}

void Trainer::flush() {
  if (shards_ != nullptr) return shards_->flush();
  deltas_ ? deltas_->flush() : adapters_.value().flush();
}

void Trainer::disconnect() {
  if (shards_ != nullptr) shards_->disconnect();
  adapters_.reset();
  deltas_.reset();
}

}  // namespace noria::run
