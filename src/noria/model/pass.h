#pragma once

#include <vector>

#include "noria/model/kv_store.h"
#include "noria/model/layout.h"
#include "noria/model/modules.h"

namespace noria::model {

// One pass of the decoder over a layout: the same code trains and serves. The model, the layout and the adapters must
// outlive it. Results are hidden states[tokens, hidden_size] before the final norm, which belongs to Head.
class Pass {
 public:
  Pass(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters);

  // Writes the tokens' keys and values into their slots of the store.
  at::Tensor serve(const KvStore& store);

  // Keeps what backward() needs: each layer's activations or, with checkpointing, only its input.
  at::Tensor forward(bool checkpointing);
  // Adds to the gradients of the trained parameters. Call it once, after forward().
  void backward(at::Tensor d_hidden);

 private:
  struct Activations {
    at::Tensor input, attention_input, raw_q, raw_k, q, k, v, attended, middle, mlp_input, gate, up, gated;
  };

  at::Tensor embed() const;
  Activations activate(std::size_t index, const at::Tensor& input) const;
  at::Tensor output(std::size_t index, const Activations& a) const;
  at::Tensor layer_backward(const Layer& layer, const Activations& a, const at::Tensor& d_out) const;

  const Model& model_;
  const Kernels& kernels_;
  const Layout& layout_;
  Modules modules_;
  at::Tensor tokens_, own_slots_, cos_, sin_;
  const KvStore* store_ = nullptr;
  std::vector<Activations> saved_;
};

// The final norm and the output layer, on the rows whose next token matters.
class Head {
 public:
  Head(const Model& model, at::Tensor hidden, std::vector<AdapterRange> adapters);

  at::Tensor logits() const { return modules_.linear(model_.head(), normed_); }
  // Returns the gradient of the hidden rows.
  at::Tensor backward(const at::Tensor& d_logits) const;

 private:
  const Model& model_;
  Modules modules_;
  at::Tensor hidden_, normed_;
};

}  // namespace noria::model
