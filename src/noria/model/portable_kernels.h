#pragma once

#include "noria/model/gathered_attention.h"
#include "noria/model/kernels.h"

namespace noria::model {

// ATen operations only, for any device, and the twins that the CUDA kernels must agree with. None of them waits for the
// device.
class PortableKernels : public Kernels, public KeyCopier {
 public:
  // Side by side in one matrix, which one product fills.
  std::vector<at::Tensor> take_outputs(Arena& arena, std::int64_t rows, at::IntArrayRef widths,
                                       at::ScalarType type) const override;
  bool keeps_linear_inputs() const override { return true; }

  Kept linear(const at::Tensor& x, Projections projections, const AdapterRows& adapters) const override;
  void linear_backward(const at::Tensor& x, Projections projections, const AdapterRows& adapters, const Kept& kept,
                       const at::Tensor& d_x) const override;
  Kept add_linear(const at::Tensor& x, Projection projection, const AdapterRows& adapters, const at::Tensor& residual,
                  const Norm* next) const override;
  void grouped_linear(const at::Tensor& x, Groups groups, GroupedProjections projections) const override;
  void grouped_linear_backward(Groups groups, GroupedProjections projections, const at::Tensor& d_x) const override;
  void grouped_gradients(const at::Tensor& x, Groups groups, GroupedProjections projections) const override;
  void copy_rows(const at::Tensor& from, const at::Tensor& from_rows, const at::Tensor& to,
                 const at::Tensor& to_rows) const override;
  void sum_rows(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& weights,
                const at::Tensor& out) const override;
  at::Tensor dot_rows(const at::Tensor& x, const at::Tensor& y) const override;
  void convolve(const at::Tensor& x, const at::Tensor& taps, const Parameter& filter,
                const at::Tensor& out) const override;
  void convolve_backward(const at::Tensor& x, const at::Tensor& taps, const Parameter& filter, const at::Tensor& d_out,
                         const at::Tensor& d_x) const override;
  void delta_rule(const DeltaRule& rule, const at::Tensor& cells, const at::Tensor& out) const override {
    portable_delta_rule(rule, cells, out);
  }
  void delta_rule_backward(const DeltaRule& rule, const at::Tensor& d_out, const DeltaInputs& d_in) const override {
    portable_delta_rule_backward(rule, d_out, d_in);
  }
  void rms_norm(const at::Tensor& x, const Norm& norm) const override;
  void rms_norm_backward(const at::Tensor& x, const Norm& norm, const at::Tensor& d_x) const override;
  void glu(Activation activation, const at::Tensor& gate, const at::Tensor& up, const at::Tensor& out) const override;
  void glu_backward(Activation activation, const at::Tensor& gate, const at::Tensor& up,
                    const at::Tensor& d_out) const override;
  std::unique_ptr<Attention> attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                       Attention::Use use) const override;
  SoftmaxStats softmax(const at::Tensor& table, double scale) const override;

  // Samples a token from each row of fp32 logits. A row of `settings` is the inverse of the temperature, or 0 to be
  // greedy, and a uniform number below 1. A row of the result is the token, or -1 if the logits are not finite, and its
  // logprob. Both are fp64.
  virtual at::Tensor draw(const at::Tensor& logits, const at::Tensor& settings) const;

 protected:
  // linear() without the biases.
  virtual Kept products(const at::Tensor& x, Projections projections, const AdapterRows& adapters) const;
  void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool opposite) const override;
  void put_rows(const at::Tensor& x, const at::Tensor& slots, const at::Tensor& to) const override;
};

const PortableKernels& portable_kernels();

}  // namespace noria::model
