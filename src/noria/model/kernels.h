#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <memory>
#include <span>

#include "noria/model/adapter.h"
#include "noria/model/arena.h"
#include "noria/model/attention.h"
#include "noria/model/delta_rule.h"

namespace noria::model {

// Which adapter each row of a pass uses.
struct AdapterRows {
  std::vector<AdapterRange> ranges;
  // The same on the device, for the kernels that read it there.
  at::Tensor tiles{};

  // The one of a pass that goes backward, or null.
  const Adapter* only() const {
    TORCH_INTERNAL_ASSERT(ranges.size() <= 1);
    return ranges.empty() ? nullptr : ranges.front().adapter;
  }
};

// What makes a block's queries, keys and values.
struct HeadLayers {
  Linear q, k, v;
  // Both or neither.
  const Parameter* q_norm = nullptr;
  const Parameter* k_norm = nullptr;
};

struct Projected {
  // Before the norms of the queries and keys. Without such norms they are `heads` themselves.
  QueriesKeysValues raw, heads;
  // RoPE's, as fp32 [tokens, pairs].
  at::Tensor cos, sin;
  // Of the norms.
  double epsilon, offset = 0;
};

// down(activation(gate(x)) * up(x))
struct MlpLayers {
  Linear gate, up, down;
  Activation activation;
};

// What an MLP's forward pass leaves. Only the kernels that wrote `gate` and `up` may read them.
struct MlpTape {
  at::Tensor gate, up, product{};
  Kept gate_up{}, down{};
};

// Where a replica keeps a layer's keys and values, and each token's place there.
struct CacheSlots {
  at::Tensor keys, values, slots;
};

// The arithmetic of the decoder, each operation with its derivative. Activations have the model's compute type and a
// row for each token, and belong to the caller. They are contiguous, except as take_outputs() lays them out. A backward
// call also adds to the gradient of each parameter that has one.
class Kernels {
 public:
  struct Projection {
    const Linear& layer;
    // In the backward pass, its gradient.
    const at::Tensor& out;
  };
  using Projections = std::initializer_list<Projection>;
  struct Norm {
    const Parameter& weight;
    double epsilon;
    const at::Tensor& out;
    // Added to the weight.
    double offset = 0;
  };
  struct GroupedProjection {
    std::span<const ExpertWeight> experts;
    // In the backward pass, its gradient.
    const at::Tensor& out;
  };
  using GroupedProjections = std::initializer_list<GroupedProjection>;
  // Where each expert's rows start, and where the last one's end.
  using Groups = std::span<const std::int64_t>;
  struct SoftmaxStats {
    at::Tensor log_normalizer, entropy;
  };
  // Tokens with their rows in rising order. Each row has some, and `starts` says where they start and end.
  struct Targets {
    at::Tensor rows, tokens, starts;
  };

  virtual ~Kernels() = default;

  // Room for the outputs of layers that read the same input.
  virtual std::vector<at::Tensor> take_outputs(Arena& arena, std::int64_t rows, at::IntArrayRef widths,
                                               at::ScalarType type) const;
  virtual AdapterRows plan_adapters(std::vector<AdapterRange> ranges, std::int64_t rows, at::Device device) const;
  // Whether the outputs of the norms and of glu() cost less to keep for the backward pass than to compute again.
  virtual bool keeps_linear_inputs() const = 0;

  // Layers that read the same input, with their biases and adapters. The outputs may also be fp32.
  virtual Kept linear(const at::Tensor& x, Projections projections, const AdapterRows& adapters) const = 0;
  // One adapter, or none, covers all rows. What the forward pass kept serves once, and may be left out.
  virtual void linear_backward(const at::Tensor& x, Projections projections, const AdapterRows& adapters,
                               const Kept& kept, const at::Tensor& d_x) const = 0;
  // The end of a block and the start of the next: out = residual + linear(x), and then its norm if there is one.
  virtual Kept add_linear(const at::Tensor& x, Projection projection, const AdapterRows& adapters,
                          const at::Tensor& residual, const Norm* next) const = 0;

  // Linear layers in which each group of rows meets its own expert's weights.
  virtual void grouped_linear(const at::Tensor& x, Groups groups, GroupedProjections projections) const = 0;
  virtual void grouped_linear_backward(Groups groups, GroupedProjections projections, const at::Tensor& d_x) const = 0;
  virtual void grouped_gradients(const at::Tensor& x, Groups groups, GroupedProjections projections) const = 0;

  // to[to_rows[i]] = from[from_rows[i]]. Undefined `to_rows` are all of them, in order.
  virtual void copy_rows(const at::Tensor& from, const at::Tensor& from_rows, const at::Tensor& to,
                         const at::Tensor& to_rows) const = 0;
  // out[i] = the sum over j of weights[i, j] * x[rows[i, j]], with fp32 weights.
  virtual void sum_rows(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& weights,
                        const at::Tensor& out) const = 0;
  // x[i] . y[i], in fp32.
  virtual at::Tensor dot_rows(const at::Tensor& x, const at::Tensor& y) const = 0;

  // out[i] = silu(the sum over j of filter[:, 0, j] * x[taps[i, j]])
  virtual void convolve(const at::Tensor& x, const at::Tensor& taps, const Parameter& filter,
                        const at::Tensor& out) const = 0;
  virtual void convolve_backward(const at::Tensor& x, const at::Tensor& taps, const Parameter& filter,
                                 const at::Tensor& d_out, const at::Tensor& d_x) const = 0;
  // `out` is [tokens, value_heads, value_dim]. `cells` are a Cache's states, and undefined in training.
  virtual void delta_rule(const DeltaRule& rule, const at::Tensor& cells, const at::Tensor& out) const = 0;
  virtual void delta_rule_backward(const DeltaRule& rule, const at::Tensor& d_out, const DeltaInputs& d_in) const = 0;

  // Over the last dimension. The backward pass takes `norm.out` as the output's gradient, and adds to `d_x`, or
  // replaces it if it is that tensor.
  virtual void rms_norm(const at::Tensor& x, const Norm& norm) const = 0;
  virtual void rms_norm_backward(const at::Tensor& x, const Norm& norm, const at::Tensor& d_x) const = 0;

  // The three projections, the norms of the heads and RoPE. The keys and values also go to the cache if there is one.
  virtual Kept project_heads(const at::Tensor& x, const HeadLayers& layer, const AdapterRows& adapters,
                             const Projected& out, const CacheSlots* cache) const;
  // The same, from projections that have been made.
  void place_heads(const HeadLayers& layer, const Projected& out, const CacheSlots* cache) const;
  // `d` has the forward pass's raw values, and as its `heads` their gradients, which become those of the raw ones.
  virtual void heads_backward(const HeadLayers& layer, const Projected& d) const;

  // out = activation(gate) * up. The backward pass overwrites `gate` and `up` with their gradients.
  virtual void glu(Activation activation, const at::Tensor& gate, const at::Tensor& up,
                   const at::Tensor& out) const = 0;
  virtual void glu_backward(Activation activation, const at::Tensor& gate, const at::Tensor& up,
                            const at::Tensor& d_out) const = 0;

  // An MLP up to its last layer. Sets the tape's `gate_up`, and its product if that is defined.
  virtual void gated_linear(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters,
                            MlpTape& tape) const;
  // Of the whole MLP, once. `d_product` is room to work in.
  virtual void mlp_backward(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, const MlpTape& tape,
                            const at::Tensor& d_out, const at::Tensor& d_product, const at::Tensor& d_x) const;

  // The spans must outlive the result.
  virtual std::unique_ptr<Attention> attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                               Attention::Use use) const = 0;

  // Of softmax(scale * row), for each row of an fp32 table. Only softmax_backward() may read the table afterwards.
  virtual SoftmaxStats softmax(const at::Tensor& table, double scale) const = 0;
  // The derivative of the weighted sum of the targets' logprobs by the scaled table, in that type.
  virtual at::Tensor softmax_backward(const at::Tensor& table, double scale, const SoftmaxStats& stats,
                                      const Targets& targets, const at::Tensor& weights, at::ScalarType type) const;

 protected:
  // RoPE in place on the start of each head of x[tokens, heads, dim]. The derivative is the opposite rotation.
  virtual void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool opposite) const = 0;
  // to[slots[i]] = x[i]
  virtual void put_rows(const at::Tensor& x, const at::Tensor& slots, const at::Tensor& to) const = 0;
};

// A view of a convolution's filter, or of its gradient, as [taps, width].
inline at::Tensor by_tap(const at::Tensor& filter) { return filter.squeeze(1).t(); }

inline Kernels::Norm norm_of(const Config& config, const Parameter& weight, const at::Tensor& out) {
  return {weight, config.norm_epsilon, out, config.norm_offset};
}

// Highway kernels, for fp32 activations on the CPU. `bf16` needs bf16 weights, and rounds what meets them if this CPU
// multiplies faster that way.
const Kernels& vector_kernels(bool bf16);

}  // namespace noria::model
