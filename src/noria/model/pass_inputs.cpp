#include "noria/model/pass_inputs.h"

#include "noria/model/tensors.h"

namespace noria::model {

PassInputs pass_inputs(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters, Outputs outputs,
                       Attention::Use use) {
  std::vector<std::int64_t> positions, slots;
  for (const AttentionSpan& span : layout.spans) {
    for (std::int64_t position = span.context(); position < std::ssize(span.slots); ++position) {
      positions.push_back(position);
      slots.push_back(span.slots[position]);
    }
  }
  const at::Device device = model.device();
  const Kernels& kernels = model.kernels();
  PassInputs inputs{to_tensor(std::vector<std::int64_t>(layout.tokens.begin(), layout.tokens.end()), device),
                    to_tensor(positions, device), to_tensor(slots, device),
                    kernels.plan_adapters(std::move(adapters), std::ssize(layout.tokens), device),
                    kernels.attention(model.head_shape(), layout.spans, use)};
  if (outputs.tokens.size() == layout.tokens.size()) return inputs;
  inputs.outputs = to_tensor(outputs.tokens, device);
  inputs.output_adapters = kernels.plan_adapters(std::move(outputs.adapters), std::ssize(outputs.tokens), device);
  return inputs;
}

}  // namespace noria::model
