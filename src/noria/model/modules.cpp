#include "noria/model/modules.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>

namespace noria::model {

using at::Tensor;

Modules::Modules(const Model& model, std::vector<AdapterRange> adapters)
    : kernels_(model.kernels()), epsilon_(model.config().rms_norm_epsilon), adapters_(std::move(adapters)) {}

Tensor Modules::product(const Tensor& a, const Tensor& b) const {
  Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
  kernels_.matmul(a, b, out, false);
  return out;
}

Tensor Modules::linear(const Linear& layer, const Tensor& x) const {
  Tensor out = product(x, layer.weight->value.t());
  if (layer.bias != nullptr) out.add_(layer.bias->value);
  for (const auto& [adapter, first, rows] : adapters_) {
    const auto& factors = adapter->factors[layer.index];
    if (!factors) continue;
    const Tensor low = product(x.narrow(0, first, rows), factors->a.value.t()).mul_(adapter->scale());
    kernels_.matmul(low, factors->b_transposed.value, out.narrow(0, first, rows), true);
  }
  return out;
}

Tensor Modules::linear_backward(const Linear& layer, const Tensor& x, const Tensor& d_out, Tensor d_x) const {
  if (d_x.defined()) {
    kernels_.matmul(d_out, layer.weight->value, d_x, true);
  } else {
    d_x = product(d_out, layer.weight->value);
  }
  if (layer.weight->grad.defined()) kernels_.matmul(d_out.t(), x, layer.weight->grad, true);
  if (layer.bias != nullptr && layer.bias->grad.defined()) layer.bias->grad.add_(d_out.sum(0));
  for (const auto& [adapter, first, rows] : adapters_) {
    const auto& factors = adapter->factors[layer.index];
    if (!factors) continue;
    const Tensor inputs = x.narrow(0, first, rows);
    const Tensor d_rows = d_out.narrow(0, first, rows);
    const Tensor d_low = product(d_rows, factors->b_transposed.value.t()).mul_(adapter->scale());
    kernels_.matmul(d_low, factors->a.value, d_x.narrow(0, first, rows), true);
    if (!factors->a.grad.defined()) continue;
    const Tensor low = product(inputs, factors->a.value.t()).mul_(adapter->scale());
    kernels_.matmul(d_low.t(), inputs, factors->a.grad, true);
    kernels_.matmul(low.t(), d_rows, factors->b_transposed.grad, true);
  }
  return d_x;
}

Tensor Modules::norm(const Parameter& weight, const Tensor& x) const {
  return kernels_.rms_norm(x, weight.value, epsilon_);
}

Tensor Modules::norm_backward(const Parameter& weight, const Tensor& x, const Tensor& d_out) const {
  if (weight.grad.defined()) {
    const Tensor unit = kernels_.rms_norm(x, at::ones_like(weight.grad), epsilon_);
    weight.grad.add_(unit.mul_(d_out).view({-1, x.size(-1)}).sum(0));
  }
  return kernels_.rms_norm_backward(x, weight.value, epsilon_, d_out);
}

}  // namespace noria::model
