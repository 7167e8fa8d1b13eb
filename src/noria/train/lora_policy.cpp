#include <ATen/ops/zeros_like.h>

#include "noria/base/files.h"
#include "noria/model/peft.h"
#include "noria/sync/adapter_publisher.h"
#include "noria/train/policy.h"

namespace noria::train {
namespace {

class LoraPolicy final : public Policy {
 public:
  LoraPolicy(const model::Model& model, model::Adapter adapter, std::string model_name)
      : model_(model), adapter_(std::move(adapter)), model_name_(std::move(model_name)) {
    for (auto& factors : adapter_.factors) {
      if (!factors) continue;
      factors->a.grad = at::zeros_like(factors->a.value);
      factors->b_transposed.grad = at::zeros_like(factors->b_transposed.value);
    }
  }

  const model::Adapter* adapter() const override { return &adapter_; }

  std::vector<Trained> trained() const override {
    std::vector<Trained> tensors;
    for (const model::Linear& linear : model_.linears()) {
      if (const auto& factors = adapter_.factors[linear.index]) {
        tensors.push_back({model::peft_tensor_name(linear, "A"), factors->a.value, factors->a.grad, false});
        tensors.push_back(
            {model::peft_tensor_name(linear, "B"), factors->b_transposed.value, factors->b_transposed.grad, true});
      }
    }
    return tensors;
  }

  // The forward pass reads the optimizer's own tensors.
  void apply_update() override {}

  void save(const std::filesystem::path& folder) const override {
    for (const auto& [name, content] : files()) write_file(folder / name, content);
  }

  void connect(std::shared_ptr<Bucket> bucket, WeightPublisherOptions options) override {
    publisher_.emplace(std::move(bucket), options);
  }

  void publish(Version version) override {
    Files folder = files();
    published_bytes_ = 0;
    for (const auto& [name, content] : folder) published_bytes_ += static_cast<double>(content.size());
    publisher_.value().publish(version, std::move(folder));
  }

  metrics::Record published_size() override { return {{"sync/bytes", published_bytes_}}; }

  void flush() override { publisher_.value().flush(); }
  void disconnect() override { publisher_.reset(); }

 private:
  Files files() const { return model::to_peft(adapter_, model_, model_name_); }

  const model::Model& model_;
  model::Adapter adapter_;
  std::string model_name_;
  std::optional<AdapterPublisher> publisher_;
  double published_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Policy> lora_policy(const model::Model& model, model::Adapter adapter, std::string model_name) {
  return std::make_unique<LoraPolicy>(model, std::move(adapter), std::move(model_name));
}

}  // namespace noria::train
