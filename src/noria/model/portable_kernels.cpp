#include "noria/model/portable_kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include "noria/model/products.h"

namespace noria::model {

using at::Tensor;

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

void PortableKernels::rms_norm(const Tensor& x, const Norm& norm) const {
  norm.out.copy_(at::rms_norm(x, {x.size(-1)}, norm.weight.value.to(x.scalar_type()), norm.epsilon));
}

// Through autograd, which picks the fused derivative on the devices that have one.
void PortableKernels::rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& d_x) const {
  const auto& [weight, epsilon, d_out] = norm;
  const Tensor input = x.detach().requires_grad_();
  const Tensor scale = weight.value.to(x.scalar_type()).detach().requires_grad_(weight.grad.defined());
  {
    const c10::AutoGradMode recording(true);
    at::rms_norm(input, {x.size(-1)}, scale, epsilon).backward(d_out);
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
  const auto halves = x.chunk(2, -1);
  const Tensor first = halves[0].clone();
  halves[0].mul_(cos.unsqueeze(1)).addcmul_(halves[1], sin.unsqueeze(1), -sign);
  halves[1].mul_(cos.unsqueeze(1)).addcmul_(first, sin.unsqueeze(1), sign);
}

void PortableKernels::put_rows(const Tensor& x, const Tensor& slots, const Tensor& to) const {
  to.index_copy_(0, slots, x);
}

void PortableKernels::swiglu(const Tensor& gate, const Tensor& up, const Tensor& out) const {
  Tensor result = out;
  at::silu_out(result, gate).mul_(up);
}

void PortableKernels::swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& d_out) const {
  const Tensor d_silu = d_out * up;
  PortableKernels::swiglu(gate, d_out, up);
  Tensor d_gate = gate;
  at::silu_backward_out(d_gate, d_silu, gate);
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
