#pragma once

#include <deque>
#include <vector>

#include "noria/base/time.h"
#include "noria/model/arena.h"
#include "noria/model/kv_store.h"
#include "noria/model/pass_inputs.h"

namespace noria::model {

// One pass of the decoder over a layout: the same code trains and serves. The model and arena must outlive it. Results
// are the outputs' hidden states before the final norm, which belongs to Head, and are valid while the pass lives.
class Pass {
 public:
  // What a forward pass leaves for the backward pass: nothing, each layer's input, or each layer's activations.
  enum class Keep { kNothing, kInputs, kActivations };

  Pass(const Model& model, PassInputs inputs, Arena& arena);

  // The memory that a pass takes for each token, backward pass included.
  static std::int64_t token_bytes(const Model& model, Keep keep);

  // A pass runs once: serve(), or forward() and then perhaps backward().
  // Serving writes the tokens' keys and values into their slots of the store. Every layer uses the same buffers.
  at::Tensor serve(const KvStore& store);

  at::Tensor forward(Keep keep);
  // Adds to the gradients of the trained parameters, and overwrites its argument. At most one adapter covers all rows.
  // Returns the host's time for computing layers again.
  Seconds backward(const at::Tensor& d_outputs);

 private:
  struct Activations {
    // All layers share these unless Kernels::keeps_linear_inputs().
    at::Tensor normed, mlp_normed, gated;
    QueriesKeysValues raw, heads;
    at::Tensor attended, middle, gate, up;
    Kept qkv_kept, attention_kept, o_kept, gate_up_kept, down_kept;
  };

  // What a layer does after attention, where tokens no longer meet. In the last layer it is done for the outputs alone.
  struct AfterAttention {
    const AdapterRows& adapters;
    at::Tensor input, attended, middle, normed, gate, up, gated;
  };

  at::Tensor rows(std::int64_t width) const;
  QueriesKeysValues new_heads() const;
  Activations& new_activations();
  bool selects_outputs(std::size_t index) const;
  Kernels::Norm norm(const Parameter* weight, const at::Tensor& out) const;
  AfterAttention after_attention(std::size_t index, const at::Tensor& input, const Activations& a) const;
  AfterAttention activate(std::size_t index, const at::Tensor& input, Activations& a) const;

  const Model& model_;
  const Kernels& kernels_;
  PassInputs in_;
  Arena& arena_;
  Arena::Scope scope_;
  at::Tensor cos_, sin_;
  const KvStore* store_ = nullptr;
  // One for each layer, or one that all layers use in turn.
  std::vector<at::Tensor> inputs_;
  std::deque<Activations> activations_;
};

// The final norm and the output layer, on the rows whose next token matters. Results are valid while it lives.
class Head {
 public:
  Head(const Model& model, at::Tensor hidden, std::vector<AdapterRange> adapters, Arena& arena);

  // In fp32, which keeps a logprob from moving by the 0.06 that a logit of 20 loses in bf16.
  at::Tensor logits() const;
  void write_logits(const at::Tensor& out) const;
  // From a gradient in the compute type, returns that of the hidden rows.
  at::Tensor backward(const at::Tensor& d_logits) const;

 private:
  const Model& model_;
  AdapterRows adapters_;
  Arena& arena_;
  Arena::Scope scope_;
  at::Tensor hidden_, normed_;
};

}  // namespace noria::model
