#include "noria/serve/step_runner.h"

namespace noria::serve {

StepRunner::StepRunner(const model::Model& model, const Capacity& capacity)
    : model_(model), store_(model, capacity.blocks * kBlockTokens), arena_(model.device()) {
  if (model::DecodeGraphs::suits(model)) graphs_.emplace(model, store_, capacity.max_sequences, capacity.max_model_len);
}

at::Tensor StepRunner::run(const Plan& plan, std::vector<model::AdapterRange> adapters, const model::Outputs& outputs) {
  for (const SlotCopy& copy : plan.copies) store_.copy(copy.from, copy.to, copy.count);
  if (graphs_ && outputs.tokens.size() == plan.layout.tokens.size()) {
    if (at::Tensor logits = graphs_->logits(plan.layout, adapters); logits.defined()) return logits;
  }
  model::Pass pass(
      model_, pass_inputs(model_, plan.layout, std::move(adapters), outputs, model::Attention::Use::kServing), arena_);
  const at::Tensor hidden = pass.serve(store_);
  return outputs.tokens.empty() ? at::Tensor() : model::Head(model_, hidden, outputs.adapters, arena_).logits();
}

}  // namespace noria::serve
