#pragma once

#include <memory>
#include <vector>

#include "noria/base/time.h"
#include "noria/model/arena.h"
#include "noria/model/kernels.h"
#include "noria/model/kv_store.h"

namespace noria::model {

// The tokens whose next token matters, in rising order. The ranges count within them.
struct Outputs {
  std::vector<std::int64_t> tokens;
  std::vector<AdapterRange> adapters;
};

// One pass of the decoder over a layout: the same code trains and serves. Its arguments must outlive it. Results are
// the outputs' hidden states before the final norm, which belongs to Head, and are valid while the pass lives.
class Pass {
 public:
  // What a forward pass leaves for the backward pass: nothing, each layer's input, or each layer's activations.
  enum class Keep { kNothing, kInputs, kActivations };

  Pass(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters, Outputs outputs, Arena& arena);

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
  // The outputs of the norms and of SwiGLU are not among them: those cost less to compute again than to keep.
  struct Activations {
    at::Tensor raw_q, raw_k;
    QueriesKeysValues heads;
    Attention::Kept attention;
    at::Tensor attended, middle, gate, up;
  };

  // What a layer does after attention, where tokens no longer meet. In the last layer it is done for the outputs alone.
  struct Rest {
    std::span<const AdapterRange> adapters;
    at::Tensor input, attended, middle, normed, gate, up, gated;
  };

  at::Tensor rows(std::int64_t width) const;
  QueriesKeysValues new_heads() const;
  Activations new_activations() const;
  Rest rest_of(std::size_t index, const at::Tensor& input, const Activations& a) const;
  Rest activate(std::size_t index, const at::Tensor& input, Activations& a) const;

  const Model& model_;
  const Kernels& kernels_;
  const Layout& layout_;
  std::vector<AdapterRange> adapters_, output_adapters_;
  Arena& arena_;
  Arena::Scope scope_;
  at::Tensor outputs_, tokens_, own_slots_, cos_, sin_, normed_, gated_;
  std::unique_ptr<Attention> attention_;
  const KvStore* store_ = nullptr;
  // One for each layer, or one that all layers use in turn.
  std::vector<at::Tensor> inputs_;
  std::vector<Activations> activations_;
};

// The final norm and the output layer, on the rows whose next token matters. Results are valid while it lives.
class Head {
 public:
  Head(const Model& model, at::Tensor hidden, std::vector<AdapterRange> adapters, Arena& arena);

  // In fp32.
  at::Tensor logits() const;
  // Returns the gradient of the hidden rows.
  at::Tensor backward(const at::Tensor& d_logits) const;

 private:
  const Model& model_;
  std::vector<AdapterRange> adapters_;
  Arena& arena_;
  Arena::Scope scope_;
  at::Tensor hidden_, normed_;
};

}  // namespace noria::model
