#include "noria/model/peft.h"
#include "noria/train/policy.h"

namespace noria::train {
namespace {

class LoraPolicy final : public Policy {
 public:
  LoraPolicy(const model::Model& model, model::Adapter adapter) : model_(model), adapter_(std::move(adapter)) {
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

  void apply_update(run::WeightWriter* /*writer*/) override { adapter_.cast(model_); }

 private:
  const model::Model& model_;
  model::Adapter adapter_;
  Trainables trainables_;
};

}  // namespace

std::unique_ptr<Policy> lora_policy(const model::Model& model, model::Adapter adapter) {
  return std::make_unique<LoraPolicy>(model, std::move(adapter));
}

}  // namespace noria::train
