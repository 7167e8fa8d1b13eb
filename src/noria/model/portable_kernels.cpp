#include "noria/model/portable_kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sigmoid.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include <utility>

#include "noria/model/products.h"

namespace noria::model {

using at::Tensor;

namespace {

// Calls body(expert, rows) for each expert that has any, where rows(x) is its part of x.
template <class Body>
void for_groups(Kernels::Groups groups, const Body& body) {
  for (std::size_t i = 0; i + 1 < groups.size(); ++i) {
    if (groups[i] < groups[i + 1]) body(i, [&](const Tensor& x) { return x.slice(0, groups[i], groups[i + 1]); });
  }
}

Tensor gathered_rows(const Tensor& x, const Tensor& rows) {
  return x.index_select(0, rows.view(-1)).unflatten(0, rows.sizes());
}

// Beside an offset, bf16 would keep little of a small weight.
Tensor scale_of(const Kernels::Norm& norm, const Tensor& x) {
  const Tensor& weight = norm.weight.value;
  return norm.offset == 0 ? weight.to(x.scalar_type()) : weight.to(at::kFloat) + norm.offset;
}

}  // namespace

std::vector<Tensor> PortableKernels::take_outputs(Arena& arena, std::int64_t rows, at::IntArrayRef widths,
                                                  at::ScalarType type) const {
  return arena.take({rows, c10::sum_integers(widths)}, type).split_with_sizes(widths, 1);
}

Kept PortableKernels::products(const Tensor& x, Projections projections, const AdapterRows& adapters) const {
  weight_products(x, projections, false);
  return adapter_products(x, projections, adapters.ranges);
}

Kept PortableKernels::linear(const Tensor& x, Projections projections, const AdapterRows& adapters) const {
  Kept kept = products(x, projections, adapters);
  for (const auto& [layer, out] : projections) {
    if (layer.bias != nullptr) out.flatten(1).add_(layer.bias->value);
  }
  return kept;
}

void PortableKernels::linear_backward(const Tensor& x, Projections projections, const AdapterRows& adapters,
                                      const Kept& kept, const Tensor& d_x) const {
  weight_products_backward(x, projections, d_x, false);
  if (adapters.only() != nullptr) adapter_products_backward(x, projections, *adapters.only(), kept, d_x);
}

Kept PortableKernels::add_linear(const Tensor& x, Projection projection, const AdapterRows& adapters,
                                 const Tensor& residual, const Norm* next) const {
  Kept kept = linear(x, {projection}, adapters);
  projection.out.add_(residual);
  if (next != nullptr) rms_norm(projection.out, *next);
  return kept;
}

void PortableKernels::grouped_linear(const Tensor& x, Groups groups, GroupedProjections projections) const {
  for_groups(groups, [&](std::size_t i, const auto& rows) {
    for (const auto& [experts, out] : projections) {
      multiply(rows(x), experts[i].part(experts[i].of->value).t(), rows(out), false);
    }
  });
}

void PortableKernels::grouped_linear_backward(Groups groups, GroupedProjections projections, const Tensor& d_x) const {
  for_groups(groups, [&](std::size_t i, const auto& rows) {
    for (bool later = false; const auto& [experts, d_out] : projections) {
      multiply(rows(d_out), experts[i].part(experts[i].of->value), rows(d_x), std::exchange(later, true));
    }
  });
}

void PortableKernels::grouped_gradients(const Tensor& x, Groups groups, GroupedProjections projections) const {
  for_groups(groups, [&](std::size_t i, const auto& rows) {
    for (const auto& [experts, d_out] : projections) {
      multiply(rows(d_out).t(), rows(x), experts[i].part(experts[i].of->grad), true);
    }
  });
}

void PortableKernels::copy_rows(const Tensor& from, const Tensor& from_rows, const Tensor& to,
                                const Tensor& to_rows) const {
  const Tensor rows = from.index_select(0, from_rows);
  if (to_rows.defined()) {
    to.index_copy_(0, to_rows, rows);
  } else {
    to.copy_(rows);
  }
}

void PortableKernels::sum_rows(const Tensor& x, const Tensor& rows, const Tensor& weights, const Tensor& out) const {
  out.copy_((gathered_rows(x, rows) * weights.unsqueeze(2)).sum(1));
}

Tensor PortableKernels::dot_rows(const Tensor& x, const Tensor& y) const { return (x.to(at::kFloat) * y).sum(1); }

void PortableKernels::convolve(const Tensor& x, const Tensor& taps, const Parameter& filter, const Tensor& out) const {
  out.copy_(at::silu((gathered_rows(x, taps) * by_tap(filter.value).to(at::kFloat)).sum(1)));
}

void PortableKernels::convolve_backward(const Tensor& x, const Tensor& taps, const Parameter& filter,
                                        const Tensor& d_out, const Tensor& d_x) const {
  const Tensor inputs = gathered_rows(x, taps), weights = by_tap(filter.value).to(at::kFloat);
  const Tensor d_sum = at::silu_backward(d_out.to(at::kFloat), (inputs * weights).sum(1)).unsqueeze(1);
  if (filter.grad.defined()) by_tap(filter.grad).add_((d_sum * inputs).sum(0));
  d_x.copy_(weights.new_zeros(x.sizes()).index_add_(0, taps.view(-1), (d_sum * weights).flatten(0, 1)));
}

void PortableKernels::rms_norm(const Tensor& x, const Norm& norm) const {
  const Tensor scale = scale_of(norm, x);
  norm.out.copy_(at::rms_norm(x.to(scale.scalar_type()), {x.size(-1)}, scale, norm.epsilon));
}

// Through autograd, which picks the fused derivative on the devices that have one.
void PortableKernels::rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& d_x) const {
  const auto& [weight, epsilon, d_out, offset] = norm;
  const Tensor scale = scale_of(norm, x).detach().requires_grad_(weight.grad.defined());
  const Tensor input = x.to(scale.scalar_type()).detach().requires_grad_();
  {
    const c10::AutoGradMode recording(true);
    at::rms_norm(input, {x.size(-1)}, scale, epsilon).backward(d_out.to(scale.scalar_type()));
  }
  if (weight.grad.defined()) weight.grad.add_(scale.grad());
  if (d_x.is_same(d_out)) {
    d_x.copy_(input.grad());
  } else {
    d_x.add_(input.grad());
  }
}

void PortableKernels::rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool opposite) const {
  const int sign = opposite ? -1 : 1;
  const auto halves = x.narrow(-1, 0, 2 * cos.size(1)).chunk(2, -1);
  const Tensor first = halves[0].clone();
  halves[0].mul_(cos.unsqueeze(1)).addcmul_(halves[1], sin.unsqueeze(1), -sign);
  halves[1].mul_(cos.unsqueeze(1)).addcmul_(first, sin.unsqueeze(1), sign);
}

void PortableKernels::put_rows(const Tensor& x, const Tensor& slots, const Tensor& to) const {
  to.index_copy_(0, slots, x);
}

void PortableKernels::glu(Activation activation, const Tensor& gate, const Tensor& up, const Tensor& out) const {
  Tensor result = out;
  if (activation == Activation::kSilu) at::silu_out(result, gate);
  if (activation == Activation::kGelu) at::gelu_out(result, gate, "tanh");
  if (activation == Activation::kSigmoid) at::sigmoid_out(result, gate);
  result.mul_(up);
}

void PortableKernels::glu_backward(Activation activation, const Tensor& gate, const Tensor& up,
                                   const Tensor& d_out) const {
  const Tensor d_activated = d_out * up;
  PortableKernels::glu(activation, gate, d_out, up);
  Tensor d_gate = gate;
  if (activation == Activation::kSilu) at::silu_backward_out(d_gate, d_activated, gate);
  if (activation == Activation::kGelu) at::gelu_backward_out(d_gate, d_activated, gate, "tanh");
  if (activation == Activation::kSigmoid) at::sigmoid_backward_out(d_gate, d_activated, gate.sigmoid());
}

std::unique_ptr<Attention> PortableKernels::attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                                      Attention::Use use) const {
  return gathered_attention(shape, spans, use, *this);
}

Kernels::SoftmaxStats PortableKernels::softmax(const Tensor& table, double scale) const {
  if (scale != 1) table.mul_(scale);
  const Tensor logprobs = table.log_softmax(-1);
  // At a row's largest element, the difference has the least rounding error.
  const Tensor log_normalizer = table.amax(-1) - logprobs.amax(-1);
  Tensor probabilities = table;
  at::exp_out(probabilities, logprobs);
  return {log_normalizer, -logprobs.mul_(table).sum(-1)};
}

Tensor PortableKernels::draw(const Tensor& logits, const Tensor& settings) const {
  const Tensor scale = settings.narrow(1, 0, 1).to(at::kFloat), greedy = scale == 0;
  const Tensor logprobs = (logits * scale.masked_fill(greedy, 1)).log_softmax(1);
  const Tensor mass = logprobs.exp().cumsum(1, at::kDouble);
  const Tensor drawn = at::searchsorted(mass, settings.narrow(1, 1, 1) * mass.narrow(1, -1, 1), false, /*right=*/true);
  const Tensor tokens = at::where(greedy, logits.argmax(1, true), drawn.clamp_max(logits.size(1) - 1));
  const Tensor failed = logprobs.sum(1, true).isfinite().logical_not();
  return at::cat({tokens.to(at::kDouble).masked_fill(failed, -1),
                  logprobs.gather(1, tokens).to(at::kDouble).masked_fill(failed, 0)},
                 1);
}

const PortableKernels& portable_kernels() {
  static const PortableKernels kernels;
  return kernels;
}

}  // namespace noria::model
