#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <limits>

#include "noria/model/kernels.h"
#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;

// Bounds the attention weights held at once to this many rows a head.
constexpr std::int64_t kTileQueries = 512;

// Consecutive queries of one span, with the heads in front: q[kv_heads, group, queries, dim], k[kv_heads, 1, keys,
// dim].
struct Tile {
  Tile(const AttentionSpan& span, std::int64_t first, const Tensor& queries, const Tensor& keys, const Tensor& values)
      : first_query(span.first_query + first),
        count(std::min(kTileQueries, span.queries - first)),
        kv_heads(keys.size(1)),
        scale(1 / std::sqrt(static_cast<double>(keys.size(2)))),
        slots(to_tensor(std::span(span.slots).first(span.context() + first + count), keys.device())),
        q(rows_of(queries)),
        k(keys.index_select(0, slots).transpose(0, 1).unsqueeze(1)),
        v(values.index_select(0, slots).transpose(0, 1).unsqueeze(1)) {
    const Tensor future =
        at::ones({count, slots.size(0)}, q.options().dtype(at::kBool)).triu(slots.size(0) - count + 1);
    weights = (q.matmul(k.mT()) * scale).masked_fill_(future, -std::numeric_limits<float>::infinity()).softmax(-1);
  }

  Tensor rows_of(const Tensor& x) const {
    return x.narrow(0, first_query, count).unflatten(1, {kv_heads, -1}).permute({1, 2, 0, 3});
  }

  std::int64_t first_query, count, kv_heads;
  double scale;
  Tensor slots, q, k, v, weights;
};

Tensor inverse_rms(const Tensor& x, double epsilon) { return (x.square().mean(-1, true) + epsilon).rsqrt(); }

class PortableKernels final : public Kernels {
 public:
  void matmul(const Tensor& a, const Tensor& b, const Tensor& out, bool accumulate) const override {
    out.addmm_(a, b.to(at::kFloat), accumulate ? 1 : 0);
  }

  Tensor rms_norm(const Tensor& x, const Tensor& weight, double epsilon) const override {
    return x * inverse_rms(x, epsilon) * weight;
  }

  Tensor rms_norm_backward(const Tensor& x, const Tensor& weight, double epsilon, const Tensor& d_out) const override {
    const Tensor scale = inverse_rms(x, epsilon);
    const Tensor unit = x * scale;
    const Tensor weighted = d_out * weight;
    return (weighted - unit * (weighted * unit).mean(-1, true)) * scale;
  }

  void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin) const override {
    const auto halves = x.chunk(2, -1);
    const Tensor first = halves[0].clone();
    halves[0].mul_(cos.unsqueeze(1)).addcmul_(halves[1], sin.unsqueeze(1), -1);
    halves[1].mul_(cos.unsqueeze(1)).addcmul_(first, sin.unsqueeze(1));
  }

  Tensor swiglu(const Tensor& gate, const Tensor& up) const override { return at::silu(gate).mul_(up); }

  void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& d_out) const override {
    const Tensor d_gate = at::silu_backward(d_out * up, gate);
    up.copy_(at::silu(gate).mul_(d_out));
    gate.copy_(d_gate);
  }

  Tensor attend(std::span<const AttentionSpan> spans, const Tensor& queries, const Tensor& keys,
                const Tensor& values) const override {
    Tensor out = at::empty_like(queries);
    for (const AttentionSpan& span : spans) {
      for (std::int64_t first = 0; first < span.queries; first += kTileQueries) {
        const Tile tile(span, first, queries, keys, values);
        tile.rows_of(out).copy_(tile.weights.matmul(tile.v));
      }
    }
    return out;
  }

  AttentionGradients attend_backward(std::span<const AttentionSpan> spans, const Tensor& queries, const Tensor& keys,
                                     const Tensor& values, const Tensor& d_out) const override {
    AttentionGradients d{at::empty_like(queries), at::zeros_like(keys), at::zeros_like(values)};
    for (const AttentionSpan& span : spans) {
      for (std::int64_t first = 0; first < span.queries; first += kTileQueries) {
        const Tile tile(span, first, queries, keys, values);
        const Tensor d_rows = tile.rows_of(d_out);
        const Tensor d_weights = d_rows.matmul(tile.v.mT());
        const Tensor d_scores = tile.weights * (d_weights - (d_weights * tile.weights).sum(-1, true)) * tile.scale;
        tile.rows_of(d.queries).copy_(d_scores.matmul(tile.k));
        d.keys.index_add_(0, tile.slots, d_scores.mT().matmul(tile.q).sum(1).transpose(0, 1));
        d.values.index_add_(0, tile.slots, tile.weights.mT().matmul(d_rows).sum(1).transpose(0, 1));
      }
    }
    return d;
  }

  SoftmaxStats softmax(const Tensor& rows, double scale) const override {
    const Tensor log_normalizer = rows.mul_(scale).logsumexp(-1);
    const Tensor logprobs = rows - log_normalizer.unsqueeze(-1);
    rows.copy_(logprobs).exp_();
    return {log_normalizer, -logprobs.mul_(rows).sum(-1)};
  }
};

}  // namespace

const Kernels& portable_kernels() {
  static const PortableKernels kernels;
  return kernels;
}

}  // namespace noria::model
