#include "noria/model/pass.h"

#include <utility>

#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;

const Adapter* only_adapter(const std::vector<AdapterRange>& ranges) {
  TORCH_INTERNAL_ASSERT(ranges.size() <= 1);
  return ranges.empty() ? nullptr : ranges.front().adapter;
}

}  // namespace

Pass::Pass(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters, Outputs outputs, Arena& arena)
    : model_(model),
      kernels_(model.kernels()),
      layout_(layout),
      adapters_(std::move(adapters)),
      output_adapters_(std::move(outputs.adapters)),
      arena_(arena),
      scope_(arena),
      outputs_(to_tensor(outputs.tokens, model.device())),
      normed_(rows(model.config().hidden_size)),
      gated_(rows(model.config().intermediate_size)) {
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
  cos_ = angles.cos().to(model.compute_type());
  sin_ = angles.sin().to(model.compute_type());
}

std::int64_t Pass::token_bytes(const Model& model, Keep keep) {
  const Config& c = model.config();
  const std::int64_t q = c.heads * c.head_dim, kv = c.kv_heads * c.head_dim;
  const std::int64_t layer = 2 * q + 2 * kv + (c.qk_norm ? q + kv : 0) + c.hidden_size + 2 * c.intermediate_size;
  const std::int64_t shared = 5 * c.hidden_size + 2 * c.intermediate_size + 2 * q + 2 * kv;
  const std::int64_t inputs = keep == Keep::kNothing ? 0 : c.layers * c.hidden_size;
  return (shared + inputs + (keep == Keep::kActivations ? c.layers : 1) * layer) *
         static_cast<std::int64_t>(c10::elementSize(model.compute_type()));
}

Tensor Pass::rows(std::int64_t width) const {
  return arena_.take({std::ssize(layout_.tokens), width}, model_.compute_type());
}

QueriesKeysValues Pass::new_heads() const {
  const Config& c = model_.config();
  const auto heads = [&](std::int64_t count) { return rows(count * c.head_dim).unflatten(1, {count, c.head_dim}); };
  return {heads(c.heads), heads(c.kv_heads), heads(c.kv_heads)};
}

Pass::Activations Pass::new_activations() const {
  const Config& c = model_.config();
  const auto like = [&](const Tensor& x) { return arena_.take(x.sizes(), x.scalar_type()); };
  Activations a;
  a.heads = new_heads();
  a.raw_q = c.qk_norm ? like(a.heads.q) : a.heads.q;
  a.raw_k = c.qk_norm ? like(a.heads.k) : a.heads.k;
  a.attended = like(a.heads.q);
  a.middle = rows(c.hidden_size);
  a.gate = rows(c.intermediate_size);
  a.up = rows(c.intermediate_size);
  return a;
}

Pass::Rest Pass::rest_of(std::size_t index, const Tensor& input, const Activations& a) const {
  if (index + 1 < model_.layers().size())
    return {adapters_, input, a.attended, a.middle, normed_, a.gate, a.up, gated_};
  const auto cut = [&](const Tensor& buffer) { return buffer.narrow(0, 0, outputs_.size(0)); };
  return {output_adapters_,
          input.index_select(0, outputs_),
          a.attended.index_select(0, outputs_),
          cut(a.middle),
          cut(normed_),
          cut(a.gate),
          cut(a.up),
          cut(gated_)};
}

// Everything before SwiGLU.
Pass::Rest Pass::activate(std::size_t index, const Tensor& input, Activations& a) const {
  const Layer& layer = model_.layers()[index];
  const double epsilon = model_.config().rms_norm_epsilon;
  const auto& [q, k, v] = a.heads;
  kernels_.rms_norm(input, *layer.attention_norm, epsilon, normed_);
  kernels_.linear(normed_, {{layer.q, a.raw_q}, {layer.k, a.raw_k}, {layer.v, v}}, adapters_, {});
  if (layer.q_norm != nullptr) {
    kernels_.rms_norm(a.raw_q, *layer.q_norm, epsilon, q);
    kernels_.rms_norm(a.raw_k, *layer.k_norm, epsilon, k);
  }
  kernels_.rotate(q, cos_, sin_);
  kernels_.rotate(k, cos_, sin_);
  if (store_ != nullptr) {
    kernels_.put_rows(k, own_slots_, store_->keys(index));
    kernels_.put_rows(v, own_slots_, store_->values(index));
    attention_->forward({q, store_->keys(index), store_->values(index)}, a.attended);
  } else {
    a.attention = attention_->forward(a.heads, a.attended);
  }
  Rest r = rest_of(index, input, a);
  if (r.input.size(0) == 0) return r;
  kernels_.linear(r.attended, {{layer.o, r.middle}}, r.adapters, r.input);
  kernels_.rms_norm(r.middle, *layer.mlp_norm, epsilon, r.normed);
  kernels_.linear(r.normed, {{layer.gate, r.gate}, {layer.up, r.up}}, r.adapters, {});
  return r;
}

Tensor Pass::serve(const KvStore& store) {
  store_ = &store;
  return forward(Keep::kNothing);
}

Tensor Pass::forward(Keep keep) {
  attention_ = kernels_.attention(model_, layout_, keep == Keep::kNothing);
  Tensor hidden = rows(model_.config().hidden_size).copy_(model_.embedding().value.index_select(0, tokens_));
  for (std::size_t i = 0; i < model_.layers().size(); ++i) {
    if (i == 0 || keep == Keep::kActivations) activations_.push_back(new_activations());
    const Rest r = activate(i, hidden, activations_.back());
    if (keep != Keep::kNothing) inputs_.push_back(std::exchange(hidden, rows(model_.config().hidden_size)));
    if (r.input.size(0) < hidden.size(0)) hidden = hidden.narrow(0, 0, r.input.size(0));
    if (r.input.size(0) == 0) break;
    kernels_.swiglu(r.gate, r.up, r.gated);
    kernels_.linear(r.gated, {{model_.layers()[i].down, hidden}}, r.adapters, r.middle);
  }
  return hidden;
}

Seconds Pass::backward(const Tensor& d_outputs) {
  const Config& c = model_.config();
  const double epsilon = c.rms_norm_epsilon;
  const Adapter* adapter = only_adapter(adapters_);
  const Tensor d_hidden = rows(c.hidden_size), d_normed = rows(c.hidden_size), d_gated = rows(c.intermediate_size),
               opposite = sin_.neg();
  const QueriesKeysValues d_heads = new_heads();
  const auto& [d_q, d_k, d_v] = d_heads;
  const Tensor d_attended = arena_.take(d_q.sizes(), d_q.scalar_type());
  const bool recompute = activations_.size() < inputs_.size();
  Seconds recomputing{};
  for (std::size_t i = inputs_.size(); i-- > 0;) {
    const Layer& layer = model_.layers()[i];
    Activations& a = activations_[recompute ? 0 : i];
    if (recompute && i + 1 < inputs_.size()) {
      const Stopwatch again;
      activate(i, inputs_[i], a);
      recomputing += Seconds(again.seconds());
    }

    const Rest r = rest_of(i, inputs_[i], a);
    const bool last = i + 1 == inputs_.size();
    const auto cut = [&](const Tensor& buffer) { return buffer.narrow(0, 0, r.input.size(0)); };
    const Tensor& d_rest = last ? d_outputs : d_hidden;
    kernels_.swiglu(r.gate, r.up, r.gated);
    kernels_.linear_backward(r.gated, {{layer.down, d_rest}}, adapter, cut(d_gated));
    kernels_.swiglu_backward(r.gate, r.up, cut(d_gated));
    kernels_.rms_norm(r.middle, *layer.mlp_norm, epsilon, r.normed);
    kernels_.linear_backward(r.normed, {{layer.gate, r.gate}, {layer.up, r.up}}, adapter, cut(d_normed));
    kernels_.rms_norm_backward(r.middle, *layer.mlp_norm, epsilon, cut(d_normed), d_rest);
    kernels_.linear_backward(r.attended, {{layer.o, d_rest}}, adapter, last ? cut(d_q) : d_attended);
    if (last) {
      // d_q was free until now.
      d_hidden.zero_().index_copy_(0, outputs_, d_outputs);
      d_attended.zero_().index_copy_(0, outputs_, cut(d_q));
    }

    attention_->backward(a.heads, a.attended, a.attention, d_attended, d_heads);
    kernels_.rotate(d_q, cos_, opposite);
    kernels_.rotate(d_k, cos_, opposite);
    if (layer.q_norm != nullptr) {
      kernels_.rms_norm_backward(a.raw_q, *layer.q_norm, epsilon, d_q, d_q);
      kernels_.rms_norm_backward(a.raw_k, *layer.k_norm, epsilon, d_k, d_k);
    }
    kernels_.rms_norm(inputs_[i], *layer.attention_norm, epsilon, normed_);
    kernels_.linear_backward(normed_, {{layer.q, d_q}, {layer.k, d_k}, {layer.v, d_v}}, adapter, d_normed);
    kernels_.rms_norm_backward(inputs_[i], *layer.attention_norm, epsilon, d_normed, d_hidden);
  }
  if (const Tensor& grad = model_.embedding().grad; grad.defined())
    grad.index_add_(0, tokens_, d_hidden.to(at::kFloat));
  return recomputing;
}

Head::Head(const Model& model, Tensor hidden, std::vector<AdapterRange> adapters, Arena& arena)
    : model_(model),
      adapters_(std::move(adapters)),
      arena_(arena),
      scope_(arena),
      hidden_(std::move(hidden)),
      normed_(arena.take(hidden_.sizes(), model.compute_type())) {
  model.kernels().rms_norm(hidden_, model.final_norm(), model.config().rms_norm_epsilon, normed_);
}

Tensor Head::logits() const {
  const Tensor logits = arena_.take({hidden_.size(0), model_.config().vocab_size}, model_.compute_type());
  model_.kernels().linear(normed_, {{model_.head(), logits}}, adapters_, {});
  return logits.to(at::kFloat);
}

Tensor Head::backward(const Tensor& d_logits) const {
  const Kernels& kernels = model_.kernels();
  Tensor d_rows = arena_.take(hidden_.sizes(), model_.compute_type());
  kernels.linear_backward(normed_, {{model_.head(), d_logits.to(model_.compute_type())}}, only_adapter(adapters_),
                          d_rows);
  kernels.rms_norm_backward(hidden_, model_.final_norm(), model_.config().rms_norm_epsilon, d_rows, d_rows);
  return d_rows;
}

}  // namespace noria::model
