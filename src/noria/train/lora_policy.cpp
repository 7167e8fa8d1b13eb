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
    std::vector<model::Parameter*> parameters;
    for (const model::Linear& linear : model_.linears()) {
      auto& factors = adapter_.factors[linear.index];
      if (!factors) continue;
      parameters.insert(parameters.end(), {&factors->a, &factors->b_transposed});
      trainables_.tensors.push_back({model::peft_tensor_name(linear, "A"), factors->a.value});
      trainables_.tensors.push_back(
          {.name = model::peft_tensor_name(linear, "B"), .value = factors->b_transposed.value, .transposed = true});
    }
    trainables_.give_gradients(parameters);
  }

  const model::Adapter* adapter() const override { return &adapter_; }
  const Trainables& trainables() const override { return trainables_; }

  void prepare_update() override {}
  void apply_update() override { adapter_.cast(model_); }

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
  Trainables trainables_;
  std::optional<AdapterPublisher> publisher_;
  double published_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Policy> lora_policy(const model::Model& model, model::Adapter adapter, std::string model_name) {
  return std::make_unique<LoraPolicy>(model, std::move(adapter), std::move(model_name));
}

}  // namespace noria::train
