#include "noria/train/trainables.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

namespace noria::train {

void Trainables::give_gradients(std::span<model::Parameter* const> parameters) {
  constexpr std::int64_t kRow = 256;
  std::vector<std::int64_t> first_rows{0};
  for (const model::Parameter* parameter : parameters) {
    first_rows.push_back(first_rows.back() + (parameter->value.numel() + kRow - 1) / kRow);
  }
  gradient = at::zeros({first_rows.back(), kRow}, parameters.front()->value.options().dtype(at::kFloat));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i]->value;
    tensors[i].grad = parameters[i]->grad =
        gradient.view(-1).narrow(0, first_rows[i] * kRow, value.numel()).view_as(value);
  }
}

void Trainables::give_owners(int ranks) {
  std::vector<Trained*> largest_first;
  largest_first.reserve(tensors.size());
  for (Trained& tensor : tensors) largest_first.push_back(&tensor);
  std::ranges::stable_sort(largest_first, std::greater(), [](const Trained* tensor) { return tensor->grad.numel(); });
  std::vector<std::int64_t> loads(ranks);
  for (Trained* tensor : largest_first) {
    const auto lightest = std::ranges::min_element(loads);
    tensor->owner = static_cast<int>(lightest - loads.begin());
    *lightest += tensor->grad.numel();
  }
}

}  // namespace noria::train
