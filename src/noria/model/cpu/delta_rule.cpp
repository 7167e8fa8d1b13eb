#include "noria/model/cpu/delta_rule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "noria/base/parallel.h"
#include "noria/model/cpu/direct.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/scratch.h"
#include "noria/model/cpu/vectors.h"

namespace noria::model::cpu {
namespace {

using std::int64_t;

// One chunk of one value head, with n tokens. With D[i, j] the decay from token j to token i, `a` that from the start
// and `e` that to the end:
//   P = D * Q K^T on and below the diagonal, and M = D * K K^T below it
//   (1 + beta M) U = beta (V - a K S)       what each token writes
//   out = a Q S + P U                       S' = a[n - 1] S + (e K)^T U
class HeadChunk {
 public:
  HeadChunk(const DeltaProblem& problem, const Chunk& chunk, int64_t head)
      : problem_(problem),
        first_(chunk.first_row),
        head_(head),
        n_(chunk.rows),
        dk_(problem.spec.key_dim),
        dv_(problem.spec.value_dim) {
    thread_local Scratch scratch;
    qk_ = scratch.floats(kMost * (8 * dk_ + 5 * dv_));
    scaled_ = qk_ + 2 * n_ * dk_;
    u_ = scaled_ + 2 * n_ * dk_;
    spare_ = u_ + n_ * dv_;
    for (int64_t row = 0; row < 2 * n_; ++row) {
      const float* raw = problem.in.mixed + qk_offset(row);
      inverse_length_[row] = 1 / std::sqrt(dot(dk_, raw, raw) + problem.length_epsilon);
      scale(dk_, inverse_length_[row] * gain(row), raw, qk_ + row * dk_);
    }
    for (int64_t i = 0; i < n_; ++i) {
      beta_[i] = 1 / (1 + std::exp(-problem.in.strength[gate_offset(i)]));
      const float decay = std::exp(problem.in.log_decay[gate_offset(i)]);
      a_[i] = unless_tiny(decay * (i > 0 ? a_[i - 1] : 1));
      for (int64_t j = 0; j < i; ++j) d_[i * n_ + j] = unless_tiny(decay * d_[(i - 1) * n_ + j]);
      d_[i * n_ + i] = 1;
      std::fill_n(&d_[i * n_ + i + 1], n_ - i - 1, 0.0F);
    }
  }

  // `before` is null for a state of zero, and may be `after`. Either result may be null too.
  void forward(const float* before, float* after, float* out) {
    if (n_ == 1 && before != nullptr && before == after) return step(after, out);
    solve(before);
    if (out != nullptr) {
      float* o = spare_;
      direct_product(n_, dv_, n_, square(pm_.data()), by_dv(u_), {o, dv_, before != nullptr});
      for (int64_t i = 0; i < n_; ++i) std::copy_n(o + i * dv_, dv_, out + out_offset(i));
    }
    if (after == nullptr) return;
    if (before != nullptr) scale(dk_ * dv_, a_[n_ - 1], before, after);
    for (int64_t i = 0; i < n_; ++i) scale(dk_, e(i), k() + i * dk_, scaled_ + i * dk_);
    direct_product(dk_, dv_, n_, by_dk(scaled_).transposed(), by_dv(u_), {after, dv_, before != nullptr});
  }

  // `d_after` is null for a leaf. Adds to the gradients of the queries and keys, which heads share, and to `d_before`
  // unless it is the `first` to write there.
  void backward(const float* before, const float* d_after, const float* d_out, const DeltaValues& d_in, float* d_before,
                bool first) {
    solve(before, false);
    // x = [d_out; -d_V]
    float* x = spare_;
    float* z = x + n_ * dv_;
    float* d_qk = z + n_ * dv_;
    float* other = d_qk + 2 * n_ * dk_;
    // By the running sum of log_decay.
    std::array<float, kMost> d_sum{};
    for (int64_t i = 0; i < n_; ++i) std::copy_n(d_out + out_offset(i), dv_, x + i * dv_);
    direct_product(n_, dv_, n_, square(pm_.data()).transposed(), by_dv(x), {z, dv_});
    if (d_after != nullptr) {
      for (int64_t i = 0; i < n_; ++i) scale(dk_, e(i), k() + i * dk_, other + i * dk_);
      direct_product(n_, dv_, dk_, by_dk(other), by_dv(d_after), {z, dv_, true});
    }
    solve_backward(z, d_in);
    through_pairs(x, d_qk, d_sum.data());
    if (before != nullptr) {
      gemm(2 * n_, dk_, dv_, by_dv(x), by_dv(before).transposed(), {other, dk_});
      for (int64_t row = 0; row < 2 * n_; ++row) {
        d_sum[row % n_] += dot(dk_, other + row * dk_, scaled_ + row * dk_);
        add_scaled(dk_, a_[row % n_], other + row * dk_, d_qk + row * dk_);
      }
      direct_product(dk_, dv_, 2 * n_, by_dk(scaled_).transposed(), by_dv(x), {d_before, dv_, !first});
    }
    if (d_after != nullptr) {
      gemm(n_, dk_, dv_, by_dv(u_), by_dv(d_after).transposed(), {other, dk_});
      for (int64_t i = 0; i < n_; ++i) {
        add_scaled(dk_, e(i), other + i * dk_, d_qk + (n_ + i) * dk_);
        const float along = i + 1 < n_ ? e(i) * dot(dk_, other + i * dk_, k() + i * dk_) : 0;
        d_sum[i] -= along, d_sum[n_ - 1] += along;
      }
      if (before != nullptr) {
        d_sum[n_ - 1] += a_[n_ - 1] * dot(dk_ * dv_, d_after, before);
        add_scaled(dk_ * dv_, a_[n_ - 1], d_after, d_before);
      }
    }
    float later = 0;
    for (int64_t i = n_; i-- > 0;) d_in.log_decay[gate_offset(i)] = later += d_sum[i];
    for (int64_t row = 0; row < 2 * n_; ++row) {
      const float *d = d_qk + row * dk_, *own = qk_ + row * dk_;
      float* to = d_in.mixed + qk_offset(row);
      add_scaled(dk_, inverse_length_[row] * gain(row), d, to);
      add_scaled(dk_, -inverse_length_[row] / gain(row) * dot(dk_, d, own), own, to);
    }
  }

 private:
  static constexpr int64_t kMost = Chunk::kMostRows;

  // Subnormal numbers would slow every product that reads them.
  static float unless_tiny(float decay) { return decay < 1e-15F ? 0 : decay; }

  // The n queries are rows 0 to n - 1, and the keys follow.
  int64_t qk_offset(int64_t row) const {
    const DeltaNetSpec& spec = problem_.spec;
    return (first_ + row % n_) * spec.width() +
           (row / n_ * spec.key_heads + head_ / (spec.value_heads / spec.key_heads)) * dk_;
  }
  int64_t v_offset(int64_t i) const {
    return (first_ + i) * problem_.spec.width() + 2 * problem_.spec.key_heads * dk_ + head_ * dv_;
  }
  int64_t gate_offset(int64_t i) const { return (first_ + i) * problem_.spec.value_heads + head_; }
  int64_t out_offset(int64_t i) const { return gate_offset(i) * dv_; }

  float gain(int64_t row) const { return row < n_ ? 1 / std::sqrt(static_cast<float>(dk_)) : 1; }
  float e(int64_t i) const { return d_[(n_ - 1) * n_ + i]; }
  const float* k() const { return qk_ + n_ * dk_; }
  float m(int64_t i, int64_t j) const { return pm_[(n_ + i) * n_ + j]; }
  Matrix by_dk(const float* data) const { return {data, dk_, 1}; }
  Matrix by_dv(const float* data) const { return {data, dv_, 1}; }
  Matrix square(const float* data) const { return {data, n_, 1}; }

  void step(float* state, float* out) const {
    float *o = out + out_offset(0), *u = u_;
    read_state(dk_, dv_, qk_, k(), state, o, u);
    scale(dv_, -beta_[0] * a_[0], u, u);
    add_scaled(dv_, beta_[0], problem_.in.mixed + v_offset(0), u);
    scale(dv_, a_[0], o, o);
    add_scaled(dv_, dot(dk_, qk_, k()), u, o);
    write_state(dk_, dv_, a_[0], k(), u, state);
  }

  // Fills P, M and U. With a state, it leaves a Q and a K in scaled_, and if it `reads`, a Q S in spare_.
  void solve(const float* before, bool reads = true) {
    gemm(2 * n_, n_, dk_, by_dk(qk_), by_dk(k()).transposed(), {pm_.data(), n_});
    for (int64_t at = 0; at < n_ * n_; ++at) pm_[at] *= d_[at], pm_[n_ * n_ + at] *= d_[at];
    float* known = spare_ + n_ * dv_;
    if (before != nullptr) {
      for (int64_t row = 0; row < 2 * n_; ++row) scale(dk_, a_[row % n_], qk_ + row * dk_, scaled_ + row * dk_);
      const int64_t skipped = reads ? 0 : n_;
      direct_product(2 * n_ - skipped, dv_, dk_, by_dk(scaled_ + skipped * dk_), by_dv(before),
                     {spare_ + skipped * dv_, dv_});
    }
    std::array<float, kMost> weights;
    for (int64_t i = 0; i < n_; ++i) {
      float* u = u_ + i * dv_;
      scale(dv_, beta_[i], problem_.in.mixed + v_offset(i), u);
      if (before != nullptr) add_scaled(dv_, -beta_[i], known + i * dv_, u);
      for (int64_t j = 0; j < i; ++j) weights[j] = -beta_[i] * m(i, j);
      add_rows(dv_, i, weights.data(), u_, u);
    }
  }

  // From the gradient of U, gives those of the values and strengths, and leaves the former's negative.
  void solve_backward(float* z, const DeltaValues& d_in) const {
    std::array<float, kMost> weights;
    for (int64_t i = n_; i-- > 0;) {
      float* own = z + i * dv_;
      for (int64_t j = i + 1; j < n_; ++j) weights[j - i - 1] = m(j, i);
      add_rows(dv_, n_ - i - 1, weights.data(), own + dv_, own);
      d_in.strength[gate_offset(i)] = dot(dv_, own, u_ + i * dv_) * (1 - beta_[i]);
      scale(dv_, beta_[i], own, d_in.mixed + v_offset(i));
      scale(dv_, -beta_[i], own, own);
    }
  }

  // The gradients that pass through P and M.
  void through_pairs(const float* x, float* d_qk, float* d_sum) const {
    std::array<float, 2 * kMost * kMost> d_pm;
    gemm(2 * n_, n_, dv_, by_dv(x), by_dv(u_).transposed(), {d_pm.data(), n_});
    for (int64_t i = 0; i < n_; ++i) {
      float *d_p = &d_pm[i * n_], *d_m = &d_pm[(n_ + i) * n_];
      for (int64_t j = 0; j < i; ++j) {
        const float along = d_p[j] * pm_[i * n_ + j] + d_m[j] * m(i, j);
        d_sum[i] += along, d_sum[j] -= along;
      }
      d_m[i] = 0;
      for (int64_t j = 0; j < n_; ++j) d_p[j] *= d_[i * n_ + j], d_m[j] *= d_[i * n_ + j];
    }
    direct_product(2 * n_, dk_, n_, square(d_pm.data()), by_dk(k()), {d_qk, dk_});
    direct_product(n_, dk_, 2 * n_, square(d_pm.data()).transposed(), by_dk(qk_), {d_qk + n_ * dk_, dk_, true});
  }

  const DeltaProblem& problem_;
  int64_t first_, head_, n_, dk_, dv_;
  // In this thread's scratch memory.
  float *qk_, *scaled_, *u_, *spare_;
  std::array<float, kMost> beta_, a_;
  std::array<float, 2 * kMost> inverse_length_;
  std::array<float, kMost * kMost> d_;
  // P and then M, whose diagonal is not used.
  std::array<float, 2 * kMost * kMost> pm_;
};

// Whether each chunk has children.
std::vector<bool> inner_chunks(const ChunkTree& tree) {
  std::vector<bool> inner(tree.chunks.size());
  for (const Chunk& chunk : tree.chunks) {
    if (chunk.parent != Chunk::kNone) inner[chunk.parent] = true;
  }
  return inner;
}

void head_backward(const DeltaProblem& problem, const ChunkTree& tree, int64_t head, const float* d_out,
                   const DeltaValues& d_in) {
  const int64_t size = problem.spec.key_dim * problem.spec.value_dim, count = std::ssize(tree.chunks);
  const std::vector<bool> inner = inner_chunks(tree);
  thread_local Scratch scratch;
  float* memory = scratch.floats(2 * std::ranges::count(inner, true) * size);
  // Each inner chunk's last state, with its gradient behind it.
  std::vector<float*> states(count);
  const auto start_of = [&](const Chunk& chunk) {
    return chunk.parent == Chunk::kNone ? nullptr : states[chunk.parent];
  };
  for (int64_t i = 0; i < count; ++i) {
    if (!inner[i]) continue;
    states[i] = std::exchange(memory, memory + 2 * size);
    HeadChunk(problem, tree.chunks[i], head).forward(start_of(tree.chunks[i]), states[i], nullptr);
  }
  std::vector<bool> written(count);
  for (int64_t i = count; i-- > 0;) {
    const Chunk& chunk = tree.chunks[i];
    float* before = start_of(chunk);
    HeadChunk(problem, chunk, head)
        .backward(before, inner[i] ? states[i] + size : nullptr, d_out, d_in, before ? before + size : nullptr,
                  before != nullptr && !written[chunk.parent]);
    if (before != nullptr) written[chunk.parent] = true;
  }
}

}  // namespace

void delta_rule(const DeltaProblem& problem, float* cells, float* out) {
  const int64_t heads = problem.spec.value_heads, size = problem.spec.key_dim * problem.spec.value_dim;
  parallel_for(problem.trees.size() * heads, [&](int64_t task) {
    const ChunkTree& tree = problem.trees[task / heads];
    const int64_t head = task % heads;
    thread_local Scratch scratch;
    float* places = scratch.floats(tree.places * size);
    const auto state = [&](const Chunk& chunk) {
      return cells != nullptr ? cells + (chunk.place * heads + head) * size : places + chunk.place * size;
    };
    const std::vector<bool> needed = cells != nullptr ? std::vector<bool>() : inner_chunks(tree);
    for (std::size_t i = 0; i < tree.chunks.size(); ++i) {
      const Chunk& chunk = tree.chunks[i];
      const float* before = chunk.parent != Chunk::kNone ? state(tree.chunks[chunk.parent])
                            : chunk.fresh                ? nullptr
                                                         : state(chunk);
      HeadChunk(problem, chunk, head).forward(before, cells != nullptr || needed[i] ? state(chunk) : nullptr, out);
    }
  });
}

void delta_rule_backward(const DeltaProblem& problem, const float* d_out, const DeltaValues& d_in) {
  const DeltaNetSpec& spec = problem.spec;
  const int64_t group = spec.value_heads / spec.key_heads;
  parallel_for(problem.trees.size() * spec.key_heads, [&](int64_t task) {
    const ChunkTree& tree = problem.trees[task / spec.key_heads];
    const int64_t key_head = task % spec.key_heads;
    for (const Chunk& chunk : tree.chunks) {
      for (int64_t row = chunk.first_row; row < chunk.first_row + chunk.rows; ++row) {
        for (const int64_t part : {key_head, spec.key_heads + key_head}) {
          std::fill_n(d_in.mixed + row * spec.width() + part * spec.key_dim, spec.key_dim, 0.0F);
        }
      }
    }
    for (int64_t i = 0; i < group; ++i) head_backward(problem, tree, key_head * group + i, d_out, d_in);
  });
}

}  // namespace noria::model::cpu
