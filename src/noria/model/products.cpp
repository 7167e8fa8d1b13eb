#include "noria/model/products.h"

#include <ATen/ops/addmm.h>

#include <utility>

namespace noria::model {
namespace {

using at::Tensor;

struct Product {
  Tensor weight, out;
};

// Makes `first` cover `next` too, if that follows it along `dim`.
bool extend(Tensor& first, const Tensor& next, int dim) {
  if (!first.is_alias_of(next) || first.strides() != next.strides() ||
      first.storage_offset() + first.size(dim) * first.stride(dim) != next.storage_offset()) {
    return false;
  }
  std::vector<std::int64_t> sizes = first.sizes().vec();
  sizes[dim] += next.size(dim);
  first = first.as_strided(sizes, first.strides());
  return true;
}

// As a matrix. Unlike flatten(), it keeps the stride of a single row.
Tensor flat(const Tensor& x) {
  return x.dim() == 2 ? x : x.as_strided({x.size(0), x.size(1) * x.size(2)}, {x.stride(0), 1});
}

std::vector<Product> joined(Kernels::Projections projections) {
  std::vector<Product> products;
  for (const auto& [layer, out] : projections) {
    Product next{layer.weight->value, flat(out)};
    Product both = products.empty() ? Product{} : products.back();
    if (!products.empty() && extend(both.weight, next.weight, 0) && extend(both.out, next.out, 1)) {
      products.back() = std::move(both);
    } else {
      products.push_back(std::move(next));
    }
  }
  return products;
}

}  // namespace

void multiply(const Tensor& left, const Tensor& right, const Tensor& out, bool accumulate, double scale) {
  const at::ScalarType type = out.scalar_type();
  const int beta = accumulate ? 1 : 0;
  // Only CUDA has products that widen. Torch takes a single row that is added to them for a bias of the operands' type.
  if (out.is_cuda() && left.scalar_type() != type && right.scalar_type() != type && (!accumulate || out.size(0) > 1)) {
    Tensor result = out;
    at::addmm_out(result, out, left, right, type, beta, scale);
  } else {
    out.addmm_(left.to(type), right.to(type), beta, scale);
  }
}

void weight_products(const Tensor& x, Kernels::Projections projections, bool accumulate) {
  for (const auto& [weight, out] : joined(projections)) multiply(flat(x), weight.t(), out, accumulate);
}

void weight_products_backward(const Tensor& x, Kernels::Projections projections, const Tensor& d_x, bool accumulate) {
  for (const auto& [weight, d_out] : joined(projections)) {
    multiply(d_out, weight, flat(d_x), std::exchange(accumulate, true));
  }
  for (const auto& [layer, d_out] : projections) {
    if (layer.weight->grad.defined()) multiply(flat(d_out).t(), flat(x), layer.weight->grad, true);
    if (layer.bias != nullptr && layer.bias->grad.defined()) {
      layer.bias->grad.add_(flat(d_out).sum(0, false, at::kFloat));
    }
  }
}

Kept adapter_products(const Tensor& x, Kernels::Projections projections, std::span<const AdapterRange> adapters) {
  Kept kept;
  for (const auto& [layer, out] : projections) {
    for (const auto& [adapter, first, rows] : adapters) {
      const auto& factors = adapter->factors[layer.index];
      if (!factors) continue;
      const Tensor& low = kept.emplace_back(flat(x).narrow(0, first, rows).mm(factors->cast_a.t()));
      multiply(low, factors->cast_b, flat(out).narrow(0, first, rows), true, adapter->scale());
    }
  }
  return kept;
}

void adapter_products_backward(const Tensor& x, Kernels::Projections projections, const Adapter& adapter,
                               const Kept& kept, const Tensor& d_x) {
  for (std::size_t next = 0; const auto& [layer, d_out] : projections) {
    const auto& factors = adapter.factors[layer.index];
    if (!factors) continue;
    const Tensor low = kept.empty() ? flat(x).mm(factors->cast_a.t()) : kept[next++];
    const Tensor d_low = flat(d_out).mm(factors->cast_b.t());
    multiply(d_low, factors->cast_a, flat(d_x), true, adapter.scale());
    if (!factors->a.grad.defined()) continue;
    const auto unpadded = [&](const Tensor& narrow) { return narrow.narrow(1, 0, adapter.options.r).t(); };
    multiply(unpadded(d_low), flat(x), factors->a.grad, true, adapter.scale());
    multiply(unpadded(low), flat(d_out), factors->b_transposed.grad, true, adapter.scale());
  }
}

}  // namespace noria::model
