#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "noria/model/layout.h"

namespace noria::model {

// The arithmetic of the decoder, each operation with its derivative. Activations are contiguous fp32; weights keep
// their checkpoint's type.
class Kernels {
 public:
  struct AttentionGradients {
    at::Tensor queries, keys, values;
  };
  struct SoftmaxStats {
    at::Tensor log_normalizer, entropy;
  };

  virtual ~Kernels() = default;

  // out (+)= a b, where `a` and `b` may be transposed views and `b` may be a weight.
  virtual void matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out, bool accumulate) const = 0;

  // Over the last dimension.
  virtual at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) const = 0;
  virtual at::Tensor rms_norm_backward(const at::Tensor& x, const at::Tensor& weight, double epsilon,
                                       const at::Tensor& d_out) const = 0;

  // RoPE in place on x[tokens, heads, dim], by cos and sin[tokens, dim / 2]. The derivative is the opposite rotation.
  virtual void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) const = 0;

  // The backward pass overwrites `gate` and `up` with their gradients.
  virtual at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) const = 0;
  virtual void swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& d_out) const = 0;

  // Queries are [tokens, heads, dim]; keys and values are [slots, kv_heads, dim].
  virtual at::Tensor attend(std::span<const AttentionSpan> spans, const at::Tensor& queries, const at::Tensor& keys,
                            const at::Tensor& values) const = 0;
  virtual AttentionGradients attend_backward(std::span<const AttentionSpan> spans, const at::Tensor& queries,
                                             const at::Tensor& keys, const at::Tensor& values,
                                             const at::Tensor& d_out) const = 0;

  // Replaces each row by softmax(scale * row).
  virtual SoftmaxStats softmax(const at::Tensor& rows, double scale) const = 0;
};

// ATen operations only, for any device.
const Kernels& portable_kernels();
// Highway kernels, for the CPU.
const Kernels& vector_kernels();

}  // namespace noria::model
