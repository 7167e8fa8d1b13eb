#include "noria/model/kernels.h"

#include <ATen/ops/zeros_like.h>

namespace noria::model {

using at::Tensor;

std::vector<Tensor> Kernels::take_outputs(Arena& arena, std::int64_t rows, at::IntArrayRef widths,
                                          at::ScalarType type) const {
  std::vector<Tensor> outputs;
  for (const std::int64_t width : widths) outputs.push_back(arena.take({rows, width}, type));
  return outputs;
}

AdapterRows Kernels::plan_adapters(std::vector<AdapterRange> ranges, std::int64_t /*rows*/,
                                   at::Device /*device*/) const {
  return {std::move(ranges)};
}

Kept Kernels::project_heads(const Tensor& x, const HeadLayers& layer, const AdapterRows& adapters, const Projected& out,
                            const CacheSlots* cache) const {
  Kept kept = linear(x, {{layer.q, out.raw.q}, {layer.k, out.raw.k}, {layer.v, out.raw.v}}, adapters);
  place_heads(layer, out, cache);
  return kept;
}

void Kernels::place_heads(const HeadLayers& layer, const Projected& out, const CacheSlots* cache) const {
  const auto& [q, k, v] = out.heads;
  if (layer.q_norm != nullptr) {
    rms_norm(out.raw.q, {*layer.q_norm, out.epsilon, q, out.offset});
    rms_norm(out.raw.k, {*layer.k_norm, out.epsilon, k, out.offset});
  }
  rotate(q, out.cos, out.sin, false);
  rotate(k, out.cos, out.sin, false);
  if (cache != nullptr) {
    put_rows(k, cache->slots, cache->keys);
    put_rows(v, cache->slots, cache->values);
  }
}

void Kernels::heads_backward(const HeadLayers& layer, const Projected& d) const {
  rotate(d.heads.q, d.cos, d.sin, true);
  rotate(d.heads.k, d.cos, d.sin, true);
  if (layer.q_norm == nullptr) return;
  rms_norm_backward(d.raw.q, {*layer.q_norm, d.epsilon, d.heads.q, d.offset}, d.heads.q);
  rms_norm_backward(d.raw.k, {*layer.k_norm, d.epsilon, d.heads.k, d.offset}, d.heads.k);
}

void Kernels::gated_linear(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, MlpTape& tape) const {
  tape.gate_up = linear(x, {{mlp.gate, tape.gate}, {mlp.up, tape.up}}, adapters);
  if (tape.product.defined()) glu(mlp.activation, tape.gate, tape.up, tape.product);
}

void Kernels::mlp_backward(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, const MlpTape& tape,
                           const Tensor& d_out, const Tensor& d_product, const Tensor& d_x) const {
  linear_backward(tape.product, {{mlp.down, d_out}}, adapters, tape.down, d_product);
  glu_backward(mlp.activation, tape.gate, tape.up, d_product);
  linear_backward(x, {{mlp.gate, tape.gate}, {mlp.up, tape.up}}, adapters, tape.gate_up, d_x);
}

// For a softmax() that leaves the probabilities in the table. A logprob's derivative is onehot - probabilities.
Tensor Kernels::softmax_backward(const Tensor& table, double /*scale*/, const SoftmaxStats& stats,
                                 const Targets& targets, const Tensor& weights, at::ScalarType type) const {
  table.mul_(at::zeros_like(stats.entropy).index_add_(0, targets.rows, weights, -1).unsqueeze(1));
  table.view(-1).index_add_(0, targets.tokens.add(targets.rows, table.size(1)), weights);
  return table.to(type);
}

}  // namespace noria::model
