#include "noria/model/adapter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "noria/base/error.h"

namespace noria::model {

double Adapter::scale() const {
  const auto rank = static_cast<double>(options.r);
  return options.lora_alpha / (options.use_rslora ? std::sqrt(rank) : rank);
}

void Adapter::cast(std::span<const Linear> linears, at::TensorOptions to) {
  const bool packs = to.dtype() != at::kFloat;
  const std::int64_t rank = padded_rank();
  if (packs && !packed.defined()) {
    const Linear& head = linears.back();
    const std::int64_t own = factors[head.index] ? head.weight->value.size(0) + head.weight->value.size(1) : 0;
    packed = at::zeros({(head.factor_offset + own) * rank}, to);
  }
  std::vector<at::Tensor> values, casts;
  for (const Linear& linear : linears) {
    if (!factors[linear.index]) continue;
    auto& [a, b, cast_a, cast_b] = *factors[linear.index];
    for (std::int64_t offset = linear.factor_offset * rank;
         const auto& [value, cast] : {std::tie(a.value, cast_a), std::tie(b.value, cast_b)}) {
      const std::int64_t width = value.size(1);
      if (!cast.defined()) cast = packs ? packed.narrow(0, offset, rank * width).view({rank, width}) : value;
      offset += rank * width;
      values.push_back(value);
      casts.push_back(rank == options.r ? cast : cast.narrow(0, 0, options.r));
    }
  }
  if (packs) at::_foreach_copy_(casts, values);
}

Adapter new_adapter(const Model& model, const LoraOptions& options, std::uint64_t seed) {
  if (options.r < 1) throw BadInput("the LoRA rank must be at least 1, not {}", options.r);
  if (options.target_modules.empty()) throw BadInput("target_modules is empty, so nothing would be trained");
  Adapter adapter{options, std::vector<std::optional<LoraFactors>>(model.linears().size())};
  std::vector<std::string>& targets = adapter.options.target_modules;
  if (std::erase(targets, "all-linear") > 0) {
    for (const Linear& linear : std::span(model.linears()).first(model.head().index)) {
      const std::string kind = linear.name.substr(linear.name.rfind('.') + 1);
      if (std::ranges::find(targets, kind) == targets.end()) targets.push_back(kind);
    }
  }
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  for (const std::string& target : targets) {
    bool matched = false;
    for (const Linear& linear : model.linears()) {
      if (linear.name != target && !linear.name.ends_with("." + target)) continue;
      matched = true;
      const at::Tensor& weight = linear.weight->value;
      const double bound = 1 / std::sqrt(static_cast<double>(weight.size(1)));
      LoraFactors& factors = adapter.factors[linear.index].emplace();
      factors.a.value =
          at::empty({options.r, weight.size(1)}, at::kFloat).uniform_(-bound, bound, generator).to(model.device());
      factors.b_transposed.value = at::zeros({options.r, weight.size(0)}, factors.a.value.options());
    }
    if (!matched) throw BadInput("target_modules has \"{}\", which names no linear layer of this model", target);
  }
  adapter.cast(model);
  return adapter;
}

}  // namespace noria::model
