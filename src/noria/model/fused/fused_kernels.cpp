#include "noria/model/fused/fused_kernels.h"

#include <ATen/ops/empty.h>

#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/arguments.h"
#include "noria/model/fused/few_rows.h"
#include "noria/model/fused/lora.h"
#include "noria/model/fused/paged_attention.h"
#include "noria/model/products.h"
#include "noria/model/tensors.h"

namespace noria::model {

using at::Tensor;
using namespace fused;

namespace {

void add_and_norm(const Tensor& x, const Tensor* residual, const Kernels::Norm* norm) {
  using Rows = cuda::Rows<cuda::Bf16>;
  cuda::launch(x.device(), cuda::RmsNorm{rows(x), residual ? rows(*residual) : Rows{}, norm ? rows(norm->out) : Rows{},
                                         norm ? value_of(&norm->weight) : nullptr, x.size(0), width(x),
                                         norm ? static_cast<float>(norm->epsilon) : 0});
}

cuda::Rope rope_of(const HeadLayers& layer, const Projected& p) {
  const auto part = [](const Tensor& raw, const Tensor& out, const Linear& linear, const Parameter* norm) {
    return cuda::RopePart{rows(raw),
                          rows(out),
                          static_cast<int>(raw.size(1)),
                          value_of(linear.bias),
                          value_of(norm),
                          norm ? data<float>(norm->grad) : nullptr,
                          {}};
  };
  return {{part(p.raw.q, p.heads.q, layer.q, layer.q_norm), part(p.raw.k, p.heads.k, layer.k, layer.k_norm),
           part(p.raw.v, p.heads.v, layer.v, nullptr)},
          float_rows(p.cos),
          float_rows(p.sin),
          nullptr,
          p.raw.q.size(0),
          static_cast<int>(p.raw.q.size(2)),
          static_cast<float>(p.epsilon)};
}

cuda::Softmax softmax_of(const Tensor& table, double scale, const Kernels::SoftmaxStats& stats) {
  return {float_rows(table), data<float>(stats.log_normalizer), data<float>(stats.entropy), table.size(0),
          width(table),      static_cast<float>(scale)};
}

}  // namespace

AdapterRows FusedKernels::plan_adapters(std::vector<AdapterRange> ranges, std::int64_t rows, at::Device device) const {
  if (!(fuses(Fusion::kLora) || fuses(Fusion::kFewRows)) || !lora_kernels_pay(ranges, rows)) return {std::move(ranges)};
  const Tensor tiles = to_tensor(lora_tiles(ranges, rows), device);
  return {std::move(ranges), tiles};
}

Kept FusedKernels::products(const Tensor& x, Projections projections, const AdapterRows& adapters) const {
  if (fuses(Fusion::kFewRows) && are_few_rows(x, projections, adapters)) {
    few_rows(x, projections, adapters);
    return {};
  }
  if (!fuses(Fusion::kLora) || !has_lora_tiles(projections, adapters))
    return PortableKernels::products(x, projections, adapters);
  Kept kept = write_lora(x, projections, adapters);
  weight_products(x, projections, true);
  return kept;
}

void FusedKernels::linear_backward(const Tensor& x, Projections projections, const AdapterRows& adapters,
                                   const Kept& kept, const Tensor& d_x) const {
  if (!fuses(Fusion::kLora) || !has_lora_tiles(projections, adapters))
    return PortableKernels::linear_backward(x, projections, adapters, kept, d_x);
  write_lora_backward(x, projections, adapters, kept, d_x);
  weight_products_backward(x, projections, d_x, true);
}

Kept FusedKernels::add_linear(const Tensor& x, Projection projection, const AdapterRows& adapters,
                              const Tensor& residual, const Norm* next) const {
  if (!fuses(Fusion::kRmsNorm)) return PortableKernels::add_linear(x, projection, adapters, residual, next);
  Kept kept = linear(x, {projection}, adapters);
  add_and_norm(projection.out, &residual, next);
  return kept;
}

// The norms of heads are part of RoPE's kernel.
void FusedKernels::rms_norm(const Tensor& x, const Norm& norm) const {
  if (!fuses(Fusion::kRmsNorm) || x.dim() != 2) return PortableKernels::rms_norm(x, norm);
  add_and_norm(x, nullptr, &norm);
}

void FusedKernels::rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& d_x) const {
  if (!fuses(Fusion::kRmsNorm) || x.dim() != 2) return PortableKernels::rms_norm_backward(x, norm, d_x);
  cuda::launch(x.device(), cuda::RmsNormBackward{rows(x), rows(norm.out), rows(d_x), value_of(&norm.weight),
                                                 data<float>(norm.weight.grad), x.size(0), width(x),
                                                 static_cast<float>(norm.epsilon), !d_x.is_same(norm.out)});
}

Kept FusedKernels::project_heads(const Tensor& x, const HeadLayers& layer, const AdapterRows& adapters,
                                 const Projected& out, const CacheSlots* cache) const {
  if (!fuses(Fusion::kRope)) return PortableKernels::project_heads(x, layer, adapters, out, cache);
  Kept kept = products(x, {{layer.q, out.raw.q}, {layer.k, out.raw.k}, {layer.v, out.raw.v}}, adapters);
  cuda::Rope rope = rope_of(layer, out);
  if (cache != nullptr) {
    rope.slots = data<std::int64_t>(cache->slots);
    rope.parts[1].cache = heads(cache->keys);
    rope.parts[2].cache = heads(cache->values);
  }
  cuda::launch(x.device(), rope);
  return kept;
}

void FusedKernels::heads_backward(const HeadLayers& layer, const Projected& d) const {
  if (!fuses(Fusion::kRope)) return PortableKernels::heads_backward(layer, d);
  cuda::launch(d.cos.device(), cuda::RopeBackward{rope_of(layer, d)});
}

void FusedKernels::glu(Activation activation, const Tensor& gate, const Tensor& up, const Tensor& out) const {
  if (!fuses(Fusion::kSwiglu) || activation != Activation::kSilu)
    return PortableKernels::glu(activation, gate, up, out);
  cuda::launch(gate.device(), cuda::Swiglu{rows(gate), rows(up), rows(out), gate.size(0), width(gate)});
}

void FusedKernels::glu_backward(Activation activation, const Tensor& gate, const Tensor& up,
                                const Tensor& d_out) const {
  if (!fuses(Fusion::kSwiglu) || activation != Activation::kSilu)
    return PortableKernels::glu_backward(activation, gate, up, d_out);
  cuda::launch(gate.device(), cuda::SwigluBackward{rows(gate), rows(up), rows(d_out), gate.size(0), width(gate)});
}

FusedKernels::Gating FusedKernels::gating(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters,
                                          const MlpTape& tape) const {
  if (mlp.activation != Activation::kSilu || mlp.gate.bias != nullptr) return Gating::kApart;
  if (fuses(Fusion::kFewRows) && are_few_rows(x, {{mlp.gate, tape.gate}}, adapters)) return Gating::kFewRows;
  return fuses(Fusion::kLora) && is_adapted_swiglu(mlp, adapters) ? Gating::kAdapted : Gating::kApart;
}

void FusedKernels::gated_linear(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters,
                                MlpTape& tape) const {
  switch (gating(x, mlp, adapters, tape)) {
    case Gating::kApart:
      return PortableKernels::gated_linear(x, mlp, adapters, tape);
    case Gating::kAdapted:
      return adapted_swiglu(x, mlp, adapters, tape);
    case Gating::kFewRows:
      return few_rows(x, {{mlp.gate, tape.gate}, {mlp.up, tape.up}}, adapters, tape.product);
  }
}

void FusedKernels::mlp_backward(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, const MlpTape& tape,
                                const Tensor& d_out, const Tensor& d_product, const Tensor& d_x) const {
  if (gating(x, mlp, adapters, tape) != Gating::kAdapted)
    return PortableKernels::mlp_backward(x, mlp, adapters, tape, d_out, d_product, d_x);
  adapted_swiglu_backward(x, mlp, adapters, tape, d_out, d_product, d_x);
}

std::unique_ptr<Attention> FusedKernels::attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                                   Attention::Use use) const {
  if (use != Attention::Use::kServing || !fuses(Fusion::kPagedAttention)) {
    return PortableKernels::attention(shape, spans, use);
  }
  return paged_attention(shape, spans, *this);
}

QueriesKeysValues FusedKernels::gather(const QueriesKeysValues& in, const KeyCopies& copies) const {
  if (!fuses(Fusion::kGather)) return PortableKernels::gather(in, copies);
  const auto fresh = [&] { return at::empty({copies.slots.size(0), in.k.size(1), in.k.size(2)}, in.k.options()); };
  QueriesKeysValues out{in.q, fresh(), fresh()};
  cuda::launch(in.k.device(),
               cuda::GatherKeys{heads(in.k), heads(in.v), rows(out.k), rows(out.v), data<std::int64_t>(copies.slots),
                                out.k.size(0), static_cast<int>(in.k.size(1)), static_cast<int>(in.k.size(2))});
  return out;
}

void FusedKernels::gather_backward(const QueriesKeysValues& d_gathered, const KeyCopies& copies,
                                   const QueriesKeysValues& d_in) const {
  if (!fuses(Fusion::kGather)) return PortableKernels::gather_backward(d_gathered, copies, d_in);
  cuda::launch(d_in.q.device(), cuda::SumKeys{{rows(d_gathered.q), rows(d_gathered.k), rows(d_gathered.v)},
                                              {rows(d_in.q), rows(d_in.k), rows(d_in.v)},
                                              data<std::int64_t>(copies.starts),
                                              data<std::int64_t>(copies.rows),
                                              d_in.q.size(0),
                                              width(d_in.q),
                                              width(d_in.k)});
}

Kernels::SoftmaxStats FusedKernels::softmax(const Tensor& table, double scale) const {
  if (!fuses(Fusion::kSoftmax)) return PortableKernels::softmax(table, scale);
  SoftmaxStats stats{at::empty({table.size(0)}, table.options()), at::empty({table.size(0)}, table.options())};
  cuda::launch(table.device(), softmax_of(table, scale, stats));
  return stats;
}

Tensor FusedKernels::softmax_backward(const Tensor& table, double scale, const SoftmaxStats& stats,
                                      const Targets& targets, const Tensor& weights, at::ScalarType type) const {
  if (!fuses(Fusion::kSoftmax)) return PortableKernels::softmax_backward(table, scale, stats, targets, weights, type);
  Tensor d_table = at::empty(table.sizes(), table.options().dtype(type));
  cuda::launch(table.device(), cuda::SoftmaxBackward{softmax_of(table, scale, stats),
                                                     {bf16(d_table), d_table.stride(0)},
                                                     data<std::int64_t>(targets.starts),
                                                     data<std::int64_t>(targets.tokens),
                                                     data<float>(weights)});
  return d_table;
}

Tensor FusedKernels::draw(const Tensor& logits, const Tensor& settings) const {
  if (!fuses(Fusion::kDraw)) return PortableKernels::draw(logits, settings);
  Tensor results = at::empty(settings.sizes(), settings.options());
  const Tensor segments = at::empty({logits.size(0), logits.size(1) / cuda::kDrawSegment + 1, 2}, logits.options());
  const cuda::Draw draw{float_rows(logits),    data<double>(settings), data<double>(results),
                        data<float>(segments), logits.size(0),         width(logits)};
  cuda::launch(logits.device(), cuda::DrawMeasure{draw});
  cuda::launch(logits.device(), cuda::DrawPick{draw});
  return results;
}

}  // namespace noria::model
