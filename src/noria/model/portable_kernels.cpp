#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <c10/core/GradMode.h>

#include <utility>

#include "noria/model/gathered_attention.h"
#include "noria/model/kernels.h"

namespace noria::model {
namespace {

using at::Tensor;

// Costs nothing where the types agree, as they do for the large weights of a model that computes in bf16.
Tensor like(const Tensor& x, const Parameter& parameter) { return parameter.value.to(x.scalar_type()); }

// grad += scale * left^T right
void add_product(const Tensor& grad, const Tensor& left, const Tensor& right, double scale = 1) {
  if (left.scalar_type() == grad.scalar_type()) {
    grad.addmm_(left.t(), right, 1, scale);
  } else {
    grad.add_(left.t().mm(right), scale);
  }
}

class PortableKernels final : public Kernels {
 public:
  void linear(const Tensor& input, std::initializer_list<Projection> projections,
              std::span<const AdapterRange> adapters, const Tensor& residual) const override {
    const Tensor x = input.flatten(1);
    for (const auto& [layer, output] : projections) {
      Tensor out = output.flatten(1);
      if (residual.defined()) {
        at::addmm_out(out, residual, x, like(x, *layer.weight).t());
      } else {
        at::mm_out(out, x, like(x, *layer.weight).t());
      }
      if (layer.bias != nullptr) out.add_(layer.bias->value);
      for (const auto& [adapter, first, rows] : adapters) {
        const auto& factors = adapter->factors[layer.index];
        if (!factors) continue;
        const Tensor low = x.narrow(0, first, rows).mm(like(x, factors->a).t());
        out.narrow(0, first, rows).addmm_(low, like(x, factors->b_transposed), 1, adapter->scale());
      }
    }
  }

  void linear_backward(const Tensor& input, std::initializer_list<Projection> projections, const Adapter* adapter,
                       const Tensor& d_input) const override {
    const Tensor x = input.flatten(1), d_x = d_input.flatten(1);
    for (int earlier = 0; const auto& [layer, d_output] : projections) {
      const Tensor d_out = d_output.flatten(1);
      d_x.addmm_(d_out, like(x, *layer.weight), std::exchange(earlier, 1));
      if (layer.weight->grad.defined()) add_product(layer.weight->grad, d_out, x);
      if (layer.bias != nullptr && layer.bias->grad.defined()) layer.bias->grad.add_(d_out.sum(0, false, at::kFloat));
      if (adapter == nullptr) continue;
      const auto& factors = adapter->factors[layer.index];
      if (!factors) continue;
      const Tensor a = like(x, factors->a);
      const Tensor d_low = d_out.mm(like(x, factors->b_transposed).t());
      d_x.addmm_(d_low, a, 1, adapter->scale());
      if (!factors->a.grad.defined()) continue;
      add_product(factors->a.grad, d_low, x, adapter->scale());
      add_product(factors->b_transposed.grad, x.mm(a.t()), d_out, adapter->scale());
    }
  }

  void rms_norm(const Tensor& x, const Parameter& weight, double epsilon, const Tensor& out) const override {
    out.copy_(at::rms_norm(x, {x.size(-1)}, like(x, weight), epsilon));
  }

  // Through autograd, which picks the fused derivative on the devices that have one.
  void rms_norm_backward(const Tensor& x, const Parameter& weight, double epsilon, const Tensor& d_out,
                         const Tensor& d_x) const override {
    const Tensor input = x.detach().requires_grad_();
    const Tensor scale = like(x, weight).detach().requires_grad_(weight.grad.defined());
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

  void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin) const override {
    const auto halves = x.chunk(2, -1);
    const Tensor first = halves[0].clone();
    halves[0].mul_(cos.unsqueeze(1)).addcmul_(halves[1], sin.unsqueeze(1), -1);
    halves[1].mul_(cos.unsqueeze(1)).addcmul_(first, sin.unsqueeze(1));
  }

  void put_rows(const Tensor& x, const Tensor& slots, const Tensor& to) const override { to.index_copy_(0, slots, x); }

  void swiglu(const Tensor& gate, const Tensor& up, const Tensor& out) const override {
    Tensor result = out;
    at::silu_out(result, gate).mul_(up);
  }

  void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& d_out) const override {
    const Tensor d_silu = d_out * up;
    swiglu(gate, d_out, up);
    Tensor d_gate = gate;
    at::silu_backward_out(d_gate, d_silu, gate);
  }

  std::unique_ptr<Attention> attention(const Model& model, const Layout& layout, bool /*decoding*/) const override {
    return gathered_attention(model, layout);
  }

  SoftmaxStats softmax(const Tensor& rows, double scale) const override {
    if (scale != 1) rows.mul_(scale);
    const Tensor logprobs = rows.log_softmax(-1);
    // At a row's largest element, the difference has the least rounding error.
    const Tensor log_normalizer = rows.amax(-1) - logprobs.amax(-1);
    Tensor probabilities = rows;
    at::exp_out(probabilities, logprobs);
    return {log_normalizer, -logprobs.mul_(rows).sum(-1)};
  }
};

}  // namespace

const Kernels& portable_kernels() {
  static const PortableKernels kernels;
  return kernels;
}

}  // namespace noria::model
