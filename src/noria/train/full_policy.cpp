#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "noria/base/files.h"
#include "noria/base/parallel.h"
#include "noria/model/host_weights.h"
#include "noria/model/tensors.h"
#include "noria/train/policy.h"
#include "noria/weights/checkpoint.h"

namespace noria::train {
namespace {

// The optimizer updates fp32 master weights. The forward pass reads them rounded to the checkpoint's type, which are
// exactly the weights that replicas get.
class FullPolicy final : public Policy {
 public:
  FullPolicy(model::Model& model, std::filesystem::path base_folder)
      : base_folder_(std::move(base_folder)), weights_(model) {
    std::map<const model::Parameter*, at::Tensor> masters;
    for (auto& [name, parameter] : model.parameters()) {
      if (model.source_of(name) != &parameter) continue;
      const at::Tensor master = masters[&parameter] =
          parameter.value.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
      parameter.grad = at::zeros_like(master);
      trained_.push_back({name, master, parameter.grad});
    }
    std::size_t tensor = 0;
    for (const auto& [name, parameter] : model.parameters()) {
      const at::Tensor& master = masters[model.source_of(name)];
      for (std::int64_t first = 0; master.defined() && first < master.numel(); first += kSliceElements) {
        slices_.push_back(
            {tensor, first, master.view(-1).slice(0, first, first + kSliceElements), parameter.value.scalar_type()});
      }
      ++tensor;
    }
  }

  const model::Adapter* adapter() const override { return nullptr; }
  std::vector<Trained> trained() const override { return trained_; }

  void apply_update() override {
    if (publisher_) publisher_->begin_writes();
    parallel_for(slices_.size(), [&](std::size_t i) {
      const auto& [tensor, first, master, type] = slices_[i];
      const at::Tensor rounded = master.to(type).cpu();
      const Bytes values = model::to_view("", rounded).data;
      if (publisher_) return publisher_->write(tensor, first, values);
      std::ranges::copy(values, weights_.views()[tensor].data.begin() + first * rounded.element_size());
    });
    for (std::size_t tensor = 0; tensor < weights_.views().size(); ++tensor) weights_.upload(tensor);
  }

  void save(const std::filesystem::path& folder) const override {
    std::vector<TensorView> tensors;
    for (const MutableTensorView& view : weights_.views()) tensors.push_back({view, view.data});
    save_safetensors(tensors, {{"format", "pt"}}, folder / "model.safetensors");
    for (const auto& [name, content] : read_model_files(base_folder_)) write_file(folder / name, content);
  }

  void connect(std::shared_ptr<Bucket> bucket, WeightPublisherOptions options) override {
    options.base_folder = base_folder_;
    publisher_.emplace(bucket, weights_.views(), options);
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
  // ATen does not split an operation of this size over its own threads.
  static constexpr std::int64_t kSliceElements = 32 * 1024;

  struct Slice {
    std::size_t tensor;
    std::int64_t first;
    at::Tensor master;
    at::ScalarType type;
  };

  std::filesystem::path base_folder_;
  model::HostWeights weights_;
  std::vector<Trained> trained_;
  std::vector<Slice> slices_;
  std::optional<WeightPublisher> publisher_;
};

}  // namespace

std::unique_ptr<Policy> full_policy(model::Model& model, std::filesystem::path base_folder) {
  return std::make_unique<FullPolicy>(model, std::move(base_folder));
}

}  // namespace noria::train
