#include "noria/model/pass.h"

#include "noria/model/tensors.h"

namespace noria::model {

using at::Tensor;

Pass::Pass(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters)
    : model_(model), kernels_(model.kernels()), layout_(layout), modules_(model, std::move(adapters)) {
  std::vector<float> positions;
  std::vector<std::int64_t> own_slots;
  for (const AttentionSpan& span : layout.spans) {
    for (std::int64_t position = span.context(); position < std::ssize(span.slots); ++position) {
      positions.push_back(static_cast<float>(position));
      own_slots.push_back(span.slots[position]);
    }
  }
  const at::Device device = model.device();
  tokens_ = to_tensor(std::vector<std::int64_t>(layout.tokens.begin(), layout.tokens.end()), device);
  own_slots_ = to_tensor(own_slots, device);
  const Tensor angles = to_tensor(positions, device).outer(to_tensor(model.config().rope_frequencies, device));
  cos_ = angles.cos();
  sin_ = angles.sin();
}

Tensor Pass::embed() const { return model_.embedding().value.index_select(0, tokens_).to(at::kFloat); }

Pass::Activations Pass::activate(std::size_t index, const Tensor& input) const {
  const Layer& layer = model_.layers()[index];
  const auto by_head = [&](const Tensor& x) { return x.view({x.size(0), -1, model_.config().head_dim}); };
  Activations a;
  a.input = input;
  a.attention_input = modules_.norm(*layer.attention_norm, input);
  a.q = by_head(modules_.linear(layer.q, a.attention_input));
  a.k = by_head(modules_.linear(layer.k, a.attention_input));
  a.v = by_head(modules_.linear(layer.v, a.attention_input));
  if (layer.q_norm != nullptr) {
    a.raw_q = a.q;
    a.raw_k = a.k;
    a.q = modules_.norm(*layer.q_norm, a.raw_q);
    a.k = modules_.norm(*layer.k_norm, a.raw_k);
  }
  kernels_.rotate(a.q, cos_, sin_);
  kernels_.rotate(a.k, cos_, sin_);
  if (store_ != nullptr) {
    a.k = store_->keys.select(0, index).index_copy_(0, own_slots_, a.k);
    a.v = store_->values.select(0, index).index_copy_(0, own_slots_, a.v);
  }
  a.attended = kernels_.attend(layout_.spans, a.q, a.k, a.v).flatten(1);
  a.middle = modules_.linear(layer.o, a.attended).add_(input);
  a.mlp_input = modules_.norm(*layer.mlp_norm, a.middle);
  a.gate = modules_.linear(layer.gate, a.mlp_input);
  a.up = modules_.linear(layer.up, a.mlp_input);
  a.gated = kernels_.swiglu(a.gate, a.up);
  return a;
}

Tensor Pass::output(std::size_t index, const Activations& a) const {
  return modules_.linear(model_.layers()[index].down, a.gated).add_(a.middle);
}

Tensor Pass::layer_backward(const Layer& layer, const Activations& a, const Tensor& d_out) const {
  kernels_.swiglu_backward(a.gate, a.up, modules_.linear_backward(layer.down, a.gated, d_out));
  const Tensor& d_gate = a.gate;
  const Tensor& d_up = a.up;
  const Tensor d_mlp_input = modules_.linear_backward(layer.gate, a.mlp_input, d_gate);
  modules_.linear_backward(layer.up, a.mlp_input, d_up, d_mlp_input);
  const Tensor d_middle = modules_.norm_backward(*layer.mlp_norm, a.middle, d_mlp_input).add_(d_out);

  const Tensor d_attended = modules_.linear_backward(layer.o, a.attended, d_middle);
  auto [d_q, d_k, d_v] = kernels_.attend_backward(layout_.spans, a.q, a.k, a.v, d_attended.view_as(a.q));
  const Tensor opposite = sin_.neg();
  kernels_.rotate(d_q, cos_, opposite);
  kernels_.rotate(d_k, cos_, opposite);
  if (layer.q_norm != nullptr) {
    d_q = modules_.norm_backward(*layer.q_norm, a.raw_q, d_q);
    d_k = modules_.norm_backward(*layer.k_norm, a.raw_k, d_k);
  }
  const Tensor d_attention_input = modules_.linear_backward(layer.q, a.attention_input, d_q.flatten(1));
  modules_.linear_backward(layer.k, a.attention_input, d_k.flatten(1), d_attention_input);
  modules_.linear_backward(layer.v, a.attention_input, d_v.flatten(1), d_attention_input);
  return modules_.norm_backward(*layer.attention_norm, a.input, d_attention_input).add_(d_middle);
}

Tensor Pass::serve(const KvStore& store) {
  store_ = &store;
  Tensor hidden = embed();
  for (std::size_t i = 0; i < model_.layers().size(); ++i) hidden = output(i, activate(i, hidden));
  return hidden;
}

Tensor Pass::forward(bool checkpointing) {
  Tensor hidden = embed();
  for (std::size_t i = 0; i < model_.layers().size(); ++i) {
    const Activations a = activate(i, hidden);
    saved_.emplace_back(checkpointing ? Activations{} : a).input = hidden;
    hidden = output(i, a);
  }
  return hidden;
}

void Pass::backward(Tensor d_hidden) {
  for (; !saved_.empty(); saved_.pop_back()) {
    const std::size_t i = saved_.size() - 1;
    if (!saved_[i].q.defined()) saved_[i] = activate(i, saved_[i].input);
    d_hidden = layer_backward(model_.layers()[i], saved_[i], d_hidden);
  }
  if (const Tensor& grad = model_.embedding().grad; grad.defined()) grad.index_add_(0, tokens_, d_hidden);
}

Head::Head(const Model& model, Tensor hidden, std::vector<AdapterRange> adapters)
    : model_(model),
      modules_(model, std::move(adapters)),
      hidden_(std::move(hidden)),
      normed_(modules_.norm(model.final_norm(), hidden_)) {}

Tensor Head::backward(const Tensor& d_logits) const {
  return modules_.norm_backward(model_.final_norm(), hidden_,
                                modules_.linear_backward(model_.head(), normed_, d_logits));
}

}  // namespace noria::model
