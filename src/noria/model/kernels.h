#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <memory>
#include <span>

#include "noria/model/adapter.h"
#include "noria/model/layout.h"

namespace noria::model {

// Queries are [tokens, heads, dim]; keys and values are [slots, kv_heads, dim], and may have a KvStore's strides.
struct QueriesKeysValues {
  at::Tensor q, k, v;
};

// Causal attention of each span of one layout over its own slots. It is planned once, and used by every layer.
class Attention {
 public:
  // Whatever else backward() needs.
  using Kept = std::vector<at::Tensor>;

  virtual ~Attention() = default;
  virtual Kept forward(const QueriesKeysValues& in, const at::Tensor& out) const = 0;
  virtual void backward(const QueriesKeysValues& in, const at::Tensor& out, const Kept& kept, const at::Tensor& d_out,
                        const QueriesKeysValues& d_in) const = 0;
};

// The arithmetic of the decoder, each operation with its derivative. Activations are contiguous, have the model's
// compute type and a row for each token, and belong to the caller. Weights keep their checkpoint's type. A backward
// call also adds to the gradient of each parameter that has one.
class Kernels {
 public:
  struct Projection {
    const Linear& layer;
    // In the backward pass, its gradient.
    const at::Tensor& out;
  };
  struct SoftmaxStats {
    at::Tensor log_normalizer, entropy;
  };

  virtual ~Kernels() = default;

  // Layers that read the same input, with their biases and adapters. `residual` is added if it is defined, and may be
  // the output itself.
  virtual void linear(const at::Tensor& x, std::initializer_list<Projection> projections,
                      std::span<const AdapterRange> adapters, const at::Tensor& residual) const = 0;
  // One adapter, or none if it is null, covers all rows.
  virtual void linear_backward(const at::Tensor& x, std::initializer_list<Projection> projections,
                               const Adapter* adapter, const at::Tensor& d_x) const = 0;

  // Over the last dimension. The backward pass adds to `d_x`, or replaces it if it is `d_out`.
  virtual void rms_norm(const at::Tensor& x, const Parameter& weight, double epsilon, const at::Tensor& out) const = 0;
  virtual void rms_norm_backward(const at::Tensor& x, const Parameter& weight, double epsilon, const at::Tensor& d_out,
                                 const at::Tensor& d_x) const = 0;

  // RoPE in place on x[tokens, heads, dim], by cos and sin[tokens, dim / 2]. The derivative is the opposite rotation.
  virtual void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) const = 0;
  // to[slots[i]] = x[i]
  virtual void put_rows(const at::Tensor& x, const at::Tensor& slots, const at::Tensor& to) const = 0;

  // The backward pass overwrites `gate` and `up` with their gradients.
  virtual void swiglu(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& out) const = 0;
  virtual void swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& d_out) const = 0;

  // The layout must outlive the result. With `decoding` it has no backward pass.
  virtual std::unique_ptr<Attention> attention(const Model& model, const Layout& layout, bool decoding) const = 0;

  // Replaces each fp32 row by softmax(scale * row).
  virtual SoftmaxStats softmax(const at::Tensor& rows, double scale) const = 0;
};

// ATen operations only, for any device. None of them waits for the device.
const Kernels& portable_kernels();
// Highway kernels, for fp32 activations on the CPU. `bf16` needs bf16 weights, and rounds what meets them if this CPU
// multiplies faster that way.
const Kernels& vector_kernels(bool bf16);

}  // namespace noria::model
