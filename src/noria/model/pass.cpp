#include "noria/model/pass.h"

#include <utility>

namespace noria::model {

using at::Tensor;

Pass::Pass(const Model& model, PassInputs inputs, Arena& arena)
    : model_(model), kernels_(model.kernels()), in_(std::move(inputs)), arena_(arena), scope_(arena) {
  const Tensor angles = in_.positions.outer(model.rope_frequencies());
  cos_ = angles.cos();
  sin_ = angles.sin();
}

std::int64_t Pass::token_bytes(const Model& model, Keep keep) {
  const Config& c = model.config();
  const std::int64_t q = c.heads * c.head_dim, kv = c.kv_heads * c.head_dim;
  const std::int64_t linear_inputs =
      model.kernels().keeps_linear_inputs() ? 2 * c.hidden_size + c.intermediate_size : 0;
  const std::int64_t layer =
      2 * q + 2 * kv + (c.qk_norm ? q + kv : 0) + c.hidden_size + 2 * c.intermediate_size + linear_inputs;
  const std::int64_t shared = 5 * c.hidden_size + 2 * c.intermediate_size + 2 * q + 2 * kv;
  const std::int64_t inputs = keep == Keep::kNothing ? 0 : c.layers * c.hidden_size;
  return (shared + inputs + (keep == Keep::kActivations ? c.layers : 1) * layer) *
         static_cast<std::int64_t>(c10::elementSize(model.compute_type()));
}

Tensor Pass::rows(std::int64_t width) const { return arena_.take({in_.tokens.size(0), width}, model_.compute_type()); }

QueriesKeysValues Pass::new_heads() const {
  const Config& c = model_.config();
  const std::int64_t kv = c.kv_heads * c.head_dim;
  const auto all =
      kernels_.take_outputs(arena_, in_.tokens.size(0), {c.heads * c.head_dim, kv, kv}, model_.compute_type());
  const auto heads = [&](const Tensor& x) {
    return x.as_strided({x.size(0), x.size(1) / c.head_dim, c.head_dim}, {x.stride(0), c.head_dim, 1});
  };
  return {heads(all[0]), heads(all[1]), heads(all[2])};
}

Pass::Activations& Pass::new_activations() {
  const Config& c = model_.config();
  const auto like = [&](const Tensor& x) { return arena_.take(x.sizes(), x.scalar_type()); };
  const bool keeps = kernels_.keeps_linear_inputs(), shares = !keeps && !activations_.empty();
  Activations& a = activations_.emplace_back();
  a.normed = shares ? activations_.front().normed : rows(c.hidden_size);
  a.mlp_normed = keeps ? rows(c.hidden_size) : a.normed;
  a.gated = shares ? activations_.front().gated : rows(c.intermediate_size);
  a.raw = new_heads();
  a.heads = c.qk_norm ? QueriesKeysValues{like(a.raw.q), like(a.raw.k), a.raw.v} : a.raw;
  a.attended = like(a.raw.q);
  a.middle = rows(c.hidden_size);
  const auto gate_and_up = kernels_.take_outputs(arena_, in_.tokens.size(0), {c.intermediate_size, c.intermediate_size},
                                                 model_.compute_type());
  a.gate = gate_and_up[0];
  a.up = gate_and_up[1];
  return a;
}

bool Pass::selects_outputs(std::size_t index) const {
  return index + 1 == model_.layers().size() && in_.outputs.defined();
}

Kernels::Norm Pass::norm(const Parameter* weight, const Tensor& out) const {
  return {*weight, model_.config().rms_norm_epsilon, out};
}

Pass::AfterAttention Pass::after_attention(std::size_t index, const Tensor& input, const Activations& a) const {
  if (!selects_outputs(index)) return {in_.adapters, input, a.attended, a.middle, a.mlp_normed, a.gate, a.up, a.gated};
  const auto cut = [&](const Tensor& buffer) { return buffer.narrow(0, 0, in_.outputs.size(0)); };
  return {in_.output_adapters,
          input.index_select(0, in_.outputs),
          a.attended.index_select(0, in_.outputs),
          cut(a.middle),
          cut(a.mlp_normed),
          cut(a.gate),
          cut(a.up),
          cut(a.gated)};
}

// Everything between the layer's first norm and SwiGLU.
Pass::AfterAttention Pass::activate(std::size_t index, const Tensor& input, Activations& a) const {
  const Layer& layer = model_.layers()[index];
  const CacheSlots cache = store_ ? CacheSlots{store_->keys(index), store_->values(index), in_.slots} : CacheSlots{};
  a.qkv_kept =
      kernels_.project_heads(a.normed, layer, in_.adapters,
                             {a.raw, a.heads, cos_, sin_, model_.config().rms_norm_epsilon}, store_ ? &cache : nullptr);
  a.attention_kept =
      in_.attention->forward(store_ ? QueriesKeysValues{a.heads.q, cache.keys, cache.values} : a.heads, a.attended);
  AfterAttention r = after_attention(index, input, a);
  if (r.input.size(0) == 0) return r;
  const Kernels::Norm mlp_norm = norm(layer.mlp_norm, r.normed);
  a.o_kept = kernels_.add_linear(r.attended, {layer.o, r.middle}, r.adapters, r.input, &mlp_norm);
  a.gate_up_kept = kernels_.linear(r.normed, {{layer.gate, r.gate}, {layer.up, r.up}}, r.adapters);
  a.down_kept = {};
  return r;
}

Tensor Pass::serve(const KvStore& store) {
  store_ = &store;
  return forward(Keep::kNothing);
}

Tensor Pass::forward(Keep keep) {
  const std::vector<Layer>& layers = model_.layers();
  Tensor hidden = rows(model_.config().hidden_size).copy_(model_.embedding().value.index_select(0, in_.tokens));
  kernels_.rms_norm(hidden, norm(layers.front().attention_norm, new_activations().normed));
  for (std::size_t i = 0; i < layers.size(); ++i) {
    Activations& a = activations_.back();
    const AfterAttention r = activate(i, hidden, a);
    if (keep != Keep::kNothing) inputs_.push_back(std::exchange(hidden, rows(model_.config().hidden_size)));
    if (r.input.size(0) < hidden.size(0)) hidden = hidden.narrow(0, 0, r.input.size(0));
    if (r.input.size(0) == 0) break;
    kernels_.swiglu(r.gate, r.up, r.gated);
    std::optional<Kernels::Norm> next;
    if (i + 1 < layers.size()) {
      next.emplace(norm(layers[i + 1].attention_norm, (keep == Keep::kActivations ? new_activations() : a).normed));
    }
    a.down_kept = kernels_.add_linear(r.gated, {layers[i].down, hidden}, r.adapters, r.middle, next ? &*next : nullptr);
  }
  return hidden;
}

Seconds Pass::backward(const Tensor& d_outputs) {
  const Config& c = model_.config();
  const Tensor d_hidden = in_.outputs.defined() ? rows(c.hidden_size) : d_outputs;
  const Tensor d_normed = rows(c.hidden_size), d_gated = rows(c.intermediate_size);
  const QueriesKeysValues d_heads = new_heads();
  const auto& [d_q, d_k, d_v] = d_heads;
  const Tensor d_attended = arena_.take(d_q.sizes(), d_q.scalar_type());
  const bool checkpointed = activations_.size() < inputs_.size(), kept = kernels_.keeps_linear_inputs();
  Seconds recomputing{};
  for (std::size_t i = inputs_.size(); i-- > 0;) {
    const Layer& layer = model_.layers()[i];
    Activations& a = activations_[checkpointed ? 0 : i];
    const bool recomputes = checkpointed && i + 1 < inputs_.size(), selects = selects_outputs(i);
    if (recomputes) {
      const Stopwatch again;
      kernels_.rms_norm(inputs_[i], norm(layer.attention_norm, a.normed));
      activate(i, inputs_[i], a);
      recomputing += Seconds(again.seconds());
    }

    const AfterAttention r = after_attention(i, inputs_[i], a);
    const auto cut = [&](const Tensor& buffer) { return buffer.narrow(0, 0, r.input.size(0)); };
    const Tensor& d_rest = selects ? d_outputs : d_hidden;
    if (recomputes || !kept) kernels_.swiglu(r.gate, r.up, r.gated);
    kernels_.linear_backward(r.gated, {{layer.down, d_rest}}, r.adapters, a.down_kept, cut(d_gated));
    kernels_.swiglu_backward(r.gate, r.up, cut(d_gated));
    if (!kept) kernels_.rms_norm(r.middle, norm(layer.mlp_norm, r.normed));
    kernels_.linear_backward(r.normed, {{layer.gate, r.gate}, {layer.up, r.up}}, r.adapters, a.gate_up_kept,
                             cut(d_normed));
    kernels_.rms_norm_backward(r.middle, norm(layer.mlp_norm, cut(d_normed)), d_rest);
    kernels_.linear_backward(r.attended, {{layer.o, d_rest}}, r.adapters, a.o_kept, selects ? cut(d_q) : d_attended);
    if (selects) {
      // d_q was free until now.
      d_hidden.zero_().index_copy_(0, in_.outputs, d_outputs);
      d_attended.zero_().index_copy_(0, in_.outputs, cut(d_q));
    }

    in_.attention->backward(a.heads, a.attended, a.attention_kept, d_attended, d_heads);
    kernels_.heads_backward(layer, {a.raw, d_heads, cos_, sin_, c.rms_norm_epsilon});
    if (!kept) kernels_.rms_norm(inputs_[i], norm(layer.attention_norm, a.normed));
    kernels_.linear_backward(a.normed, {{layer.q, d_q}, {layer.k, d_k}, {layer.v, d_v}}, in_.adapters, a.qkv_kept,
                             d_normed);
    kernels_.rms_norm_backward(inputs_[i], norm(layer.attention_norm, d_normed), d_hidden);
  }
  if (const Tensor& grad = model_.embedding().grad; grad.defined())
    grad.index_add_(0, in_.tokens, d_hidden.to(at::kFloat));
  return recomputing;
}

Head::Head(const Model& model, Tensor hidden, std::vector<AdapterRange> adapters, Arena& arena)
    : model_(model),
      adapters_{std::move(adapters)},
      arena_(arena),
      scope_(arena),
      hidden_(std::move(hidden)),
      normed_(arena.take(hidden_.sizes(), model.compute_type())) {
  model.kernels().rms_norm(hidden_, {model.final_norm(), model.config().rms_norm_epsilon, normed_});
}

Tensor Head::logits() const {
  Tensor logits = arena_.take({hidden_.size(0), model_.config().vocab_size}, at::kFloat);
  write_logits(logits);
  return logits;
}

void Head::write_logits(const Tensor& out) const {
  model_.kernels().linear(normed_, {{model_.head(), out}}, adapters_);
}

Tensor Head::backward(const Tensor& d_logits) const {
  const Kernels& kernels = model_.kernels();
  Tensor d_rows = arena_.take(hidden_.sizes(), model_.compute_type());
  kernels.linear_backward(normed_, {{model_.head(), d_logits}}, adapters_, {}, d_rows);
  kernels.rms_norm_backward(hidden_, {model_.final_norm(), model_.config().rms_norm_epsilon, d_rows}, d_rows);
  return d_rows;
}

}  // namespace noria::model
