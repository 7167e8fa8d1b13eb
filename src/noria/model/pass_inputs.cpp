#include "noria/model/pass_inputs.h"

#include <ATen/ops/tensor.h>

#include "noria/model/tensors.h"

namespace noria::model {

std::vector<Rotation> rotations_at(const Model& model, const at::Tensor& positions) {
  std::vector<Rotation> rotations;
  for (std::size_t i = 0; i < model.inventory().ropes.size(); ++i) {
    const at::Tensor angles = positions.outer(model.rope_frequencies(i));
    const Rotation& own = rotations.emplace_back(Rotation{angles.cos(), angles.sin()});
    if (const float amplitude = model.inventory().ropes[i].amplitude; amplitude != 1) {
      own.cos.mul_(amplitude), own.sin.mul_(amplitude);
    }
  }
  return rotations;
}

PassInputs pass_inputs(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters, Outputs outputs,
                       Attention::Use use, const Remembered& remembered) {
  std::vector<std::int64_t> positions, slots;
  for (const AttentionSpan& span : layout.spans) {
    for (std::int64_t position = span.context(); position < std::ssize(span.slots); ++position) {
      positions.push_back(position);
      slots.push_back(span.slots[position]);
    }
  }
  const at::Device device = model.device();
  const Kernels& kernels = model.kernels();
  const std::int64_t count = std::ssize(layout.tokens);
  PassInputs in{to_tensor(std::vector<std::int64_t>(layout.tokens.begin(), layout.tokens.end()), device),
                {count, to_tensor(slots, device), kernels.plan_adapters(std::move(adapters), count, device)},
                rotations_at(model, to_tensor(positions, device))};
  for (const HeadShape& shape : model.inventory().attentions) {
    in.attentions.push_back(kernels.attention(shape, layout.spans, use));
  }
  if (const auto& net = model.inventory().delta_net) {
    const Taps taps = plan_taps(layout.spans, remembered.cells, net->taps);
    in.recurrence = {plan_chunks(layout.spans, remembered.cells), to_tensor(taps.rows, device).view({count, net->taps}),
                     to_tensor(taps.loaded, device), to_tensor(taps.saved, device), to_tensor(taps.saved_to, device)};
  }
  if (const auto& routes = remembered.routes; !routes.empty()) {
    in.all.routes = at::tensor(at::ArrayRef(routes.data(), routes.size())).view({count, -1}).to(device);
  }
  const std::int64_t kept = std::ssize(outputs.tokens);
  if (kept == count) return in;
  in.output_places = to_tensor(outputs.tokens, device);
  const auto select = [&](const at::Tensor& x) { return x.defined() ? x.index_select(0, in.output_places) : x; };
  in.outputs = {kept, select(in.all.slots), kernels.plan_adapters(std::move(outputs.adapters), kept, device),
                select(in.all.routes)};
  return in;
}

}  // namespace noria::model
