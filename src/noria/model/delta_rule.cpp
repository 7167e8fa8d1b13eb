#include "noria/model/delta_rule.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <map>

namespace noria::model {
namespace {

using at::Tensor;

// A chunk's tokens with the heads in front. Returns their outputs, and advances the state.
Tensor advance_chunk(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& log_decay, const Tensor& beta,
                     Tensor& state) {
  // between[i, j] is the decay from token j to token i. Summing each run alone spares it the rounding of long sums.
  const Tensor between = log_decay.expand({-1, -1, q.size(1)}).tril(-1).cumsum(1).exp().tril();
  const Tensor from_start = log_decay.cumsum(1).exp();
  const Tensor written =
      at::linalg_solve_triangular(beta * between * k.matmul(k.mT()), beta * (v - from_start * k.matmul(state)),
                                  /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
  Tensor out = from_start * q.matmul(state) + (between * q.matmul(k.mT())).matmul(written);
  state = from_start.narrow(1, -1, 1) * state + (k.mT() * between.narrow(1, -1, 1)).matmul(written);
  return out;
}

Tensor outputs_of(const DeltaRule& rule, const DeltaInputs& in, const Tensor& cells) {
  const auto& [key_heads, heads, key_dim, value_dim, taps] = rule.spec;
  const auto parts =
      in.mixed.to(at::kFloat).split_with_sizes({key_heads * key_dim, key_heads * key_dim, heads * value_dim}, 1);
  const auto unit = [&spec = rule.spec](const Tensor& part) {
    const Tensor x = part.unflatten(1, {spec.key_heads, -1}).repeat_interleave(spec.value_heads / spec.key_heads, 1);
    return x * (x.square().sum(-1, true) + kLengthEpsilon).rsqrt();
  };
  const Tensor q = unit(parts[0]) / std::sqrt(key_dim), k = unit(parts[1]), v = parts[2].unflatten(1, {heads, -1});
  const Tensor log_decay = in.log_decay.unsqueeze(2), beta = in.strength.sigmoid().unsqueeze(2);
  std::map<std::int64_t, Tensor> by_row;
  for (const ChunkTree& tree : rule.trees) {
    std::vector<Tensor> states;
    for (const Chunk& chunk : tree.chunks) {
      const auto of = [&](const Tensor& x) { return x.narrow(0, chunk.first_row, chunk.rows).transpose(0, 1); };
      Tensor state = chunk.parent != Chunk::kNone ? states[chunk.parent]
                     : chunk.fresh                ? q.new_zeros({heads, key_dim, value_dim})
                                                  : cells[chunk.place];
      by_row[chunk.first_row] = advance_chunk(of(q), of(k), of(v), of(log_decay), of(beta), state).transpose(0, 1);
      states.push_back(state);
    }
    if (cells.defined()) cells[tree.chunks.back().place].copy_(states.back());
  }
  std::vector<Tensor> outputs;
  outputs.reserve(by_row.size());
  for (const auto& [row, out] : by_row) outputs.push_back(out);
  return at::cat(outputs);
}

}  // namespace

void portable_delta_rule(const DeltaRule& rule, const Tensor& cells, const Tensor& out) {
  out.copy_(outputs_of(rule, rule.in, cells));
}

void portable_delta_rule_backward(const DeltaRule& rule, const Tensor& d_out, const DeltaInputs& d_in) {
  const auto leaf = [](const Tensor& x) { return x.detach().requires_grad_(); };
  const DeltaInputs in{leaf(rule.in.mixed), leaf(rule.in.log_decay), leaf(rule.in.strength)};
  {
    const c10::AutoGradMode recording(true);
    outputs_of(rule, in, {}).backward(d_out.to(at::kFloat));
  }
  d_in.mixed.copy_(in.mixed.grad());
  d_in.log_decay.copy_(in.log_decay.grad());
  d_in.strength.copy_(in.strength.grad());
}

}  // namespace noria::model
