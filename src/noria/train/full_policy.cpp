#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "noria/base/files.h"
#include "noria/base/parallel.h"
#include "noria/model/host_weights.h"
#include "noria/model/tensors.h"
#include "noria/train/policy.h"
#include "noria/weights/checkpoint.h"

namespace noria::train {
namespace {

using at::Tensor;

Tensor bits_of(const Tensor& x) { return x.view(-1).view(x.element_size() == 2 ? at::kShort : at::kInt); }

// The optimizer updates fp32 master weights, each on one rank. The forward pass reads them rounded to the checkpoint's
// type, which are exactly the weights that replicas get.
class FullPolicy final : public Policy {
 public:
  FullPolicy(model::Model& model, std::filesystem::path base_folder, Ranks& ranks)
      : base_folder_(std::move(base_folder)), ranks_(ranks) {
    if (ranks.leads()) host_.emplace(model);
    std::vector<model::Parameter*> parameters;
    for (auto& [name, parameter] : model.parameters()) {
      if (model.source_of(name) != &parameter) continue;
      parameters.push_back(&parameter);
      trainables_.tensors.push_back({name});
    }
    trainables_.give_gradients(parameters);
    trainables_.give_owners(ranks.count());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      Trained& trained = trainables_.tensors[i];
      if (trained.owner != ranks.rank()) continue;
      trained.value = parameters[i]->stored().to(model.device(), at::kFloat, false, /*copy=*/true);
    }
    for (std::size_t place = 0; const auto& [name, parameter] : model.parameters()) {
      const auto source = std::ranges::find(parameters, model.source_of(name));
      if (source != parameters.end()) {
        stored_.push_back({place, parameter.value, parameter.stored().scalar_type(),
                           trainables_.tensors[source - parameters.begin()]});
      }
      ++place;
    }
  }

  const model::Adapter* adapter() const override { return nullptr; }
  const Trainables& trainables() const override { return trainables_; }

  void prepare_update() override {
    if (publisher_) publisher_->begin_writes();
  }

  void apply_update() override {
    for (const auto& [place, live, type, master] : stored_) {
      Tensor values = master.value;
      if (ranks_.count() > 1) {
        values = values.defined() ? values.to(type) : at::empty_like(live, type);
        ranks_.broadcast(values, master.owner.value());
      }
      if (host_ && !host_->is_copy()) {
        write_whole(place, values, type);
        continue;
      }
      values = values.to(type);
      if (host_) write_changes(place, live, values);
      live.copy_(values);
    }
  }

  void save(const std::filesystem::path& folder) const override {
    std::vector<TensorView> tensors;
    for (const MutableTensorView& view : host_.value().views()) tensors.push_back({view, view.data});
    save_safetensors(tensors, {{"format", "pt"}}, folder / "model.safetensors");
    for (const auto& [name, content] : read_model_files(base_folder_)) write_file(folder / name, content);
  }

  void connect(std::shared_ptr<Bucket> bucket, WeightPublisherOptions options) override {
    options.base_folder = base_folder_;
    publisher_.emplace(bucket, host_.value().views(), options);
  }

  void publish(Version version) override { publisher_.value().publish(version); }

  metrics::Record published_size() override {
    const EncodedVersion encoded = publisher_.value().encoded();
    return {{"sync/bytes", static_cast<double>(encoded.bytes)},
            {"sync/changed_weights", static_cast<double>(encoded.changed)},
            {"sync/density", encoded.density}};
  }

  void flush() override { publisher_.value().flush(); }
  void disconnect() override { publisher_.reset(); }

 private:
  // A tensor of the checkpoint, at its place in Model::parameters().
  struct Stored {
    std::size_t place;
    Tensor live;
    // In the checkpoint. The live tensor may be its rounding.
    at::ScalarType type;
    Trained master;
  };

  // Rounds host values and writes them to the host's weights, a cached slice at a time.
  void write_whole(std::size_t place, const Tensor& values, at::ScalarType type) {
    // ATen does not split an operation of this size over its own threads.
    constexpr std::int64_t kSlice = 32 * 1024;
    const MutableBytes weights = host_.value().views()[place].data;
    parallel_for((values.numel() + kSlice - 1) / kSlice, [&](std::int64_t slice) {
      const std::int64_t first = slice * kSlice;
      const Tensor rounded = values.view(-1).slice(0, first, first + kSlice).to(type);
      const Bytes bytes = model::to_view("", rounded).data;
      if (publisher_) return publisher_->write(place, first, bytes);
      std::ranges::copy(bytes, weights.begin() + first * rounded.element_size());
    });
  }

  // Compares on the device, so that only what has changed crosses to the host.
  void write_changes(std::size_t place, const Tensor& before, const Tensor& after) {
    const bool comparable = publisher_ && before.scalar_type() == after.scalar_type();
    const Tensor changed = comparable ? bits_of(before).ne(bits_of(after)).nonzero().view(-1) : Tensor();
    if (!comparable || changed.numel() > after.numel() / 8) return write_whole(place, after.cpu(), after.scalar_type());
    const Tensor positions = changed.cpu().contiguous(), values = after.take(changed).cpu();
    publisher_->write_at(place, std::span(positions.const_data_ptr<std::int64_t>(), positions.numel()),
                         model::to_view("", values).data);
  }

  std::filesystem::path base_folder_;
  Ranks& ranks_;
  std::optional<model::HostWeights> host_;
  Trainables trainables_;
  std::vector<Stored> stored_;
  std::optional<WeightPublisher> publisher_;
};

}  // namespace

std::unique_ptr<Policy> full_policy(model::Model& model, std::filesystem::path base_folder, Ranks& ranks) {
  return std::make_unique<FullPolicy>(model, std::move(base_folder), ranks);
}

}  // namespace noria::train
