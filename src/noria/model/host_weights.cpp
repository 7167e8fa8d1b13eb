#include "noria/model/host_weights.h"

#include "noria/model/tensors.h"

namespace noria::model {

HostWeights::HostWeights(const Model& model) : is_copy_(model.portable() != nullptr) {
  for (const auto& [name, parameter] : model.parameters()) {
    live_.push_back(parameter.value);
    const at::Tensor& stored = parameter.stored();
    const bool copy = is_copy_ && !parameter.exact.defined();
    host_.push_back(stored.to(at::kCPU, stored.scalar_type(), /*non_blocking=*/false, copy));
    views_.push_back(to_mutable_view(name, host_.back()));
  }
}

void HostWeights::upload(std::size_t tensor, const std::optional<std::vector<std::int64_t>>& positions) const {
  if (!is_copy_) return;
  const at::Tensor& live = live_[tensor];
  if (!positions) {
    live.copy_(host_[tensor]);
    return;
  }
  const at::Tensor places = to_tensor(*positions, at::kCPU);
  live.view(-1).index_copy_(0, places.to(live.device()), host_[tensor].take(places).to(live.options()));
}

}  // namespace noria::model
