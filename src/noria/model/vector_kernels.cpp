#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>

#include "noria/base/parallel.h"
#include "noria/model/cpu/attention.h"
#include "noria/model/cpu/delta_rule.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/rows.h"
#include "noria/model/cpu/scratch.h"
#include "noria/model/cpu/vectors.h"
#include "noria/model/kernels.h"
#include "noria/model/vector_linear.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

// Calls body(row, width) for each row.
template <class Body>
void for_rows(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kTaskFloats = 12 * 1024;
  const int64_t band = std::max<int64_t>(1, kTaskFloats / width);
  const auto run = [&](int64_t task) {
    for (int64_t row = task * band; row < std::min(rows, (task + 1) * band); ++row) body(row, width);
  };
  parallel_for((rows + band - 1) / band, std::cref(run));
}

// With the last dimension of x as the row.
template <class Body>
void for_rows(const Tensor& x, const Body& body) {
  for_rows(x.numel() / x.size(-1), x.size(-1), body);
}

// In fp32 and with its offset. Valid until this thread's next call.
const float* widened(const Kernels::Norm& norm) {
  const Tensor& weight = norm.weight.value;
  thread_local cpu::Scratch scratch;
  float* wide = scratch.floats(weight.numel());
  const auto widen = [&](const auto* from) {
    std::transform(from, from + weight.numel(), wide,
                   [offset = static_cast<float>(norm.offset)](float x) { return x + offset; });
  };
  if (weight.scalar_type() == at::kFloat) widen(floats(weight));
  if (weight.scalar_type() == at::kHalf) widen(weight.const_data_ptr<at::Half>());
  if (weight.scalar_type() == at::kBFloat16) widen(weight.const_data_ptr<at::BFloat16>());
  return wide;
}

const int64_t* indices(const Tensor& x) { return x.const_data_ptr<int64_t>(); }

cpu::DeltaValues values_of(const DeltaInputs& in) {
  return {floats(in.mixed), floats(in.log_decay), floats(in.strength)};
}

Tensor wide_filter(const Parameter& filter) { return by_tap(filter.value).to(at::kFloat).contiguous(); }

class BundledAttention final : public Attention {
 public:
  BundledAttention(const HeadShape& shape, std::span<const AttentionSpan> spans, Use use)
      : bundles_(cpu::plan_attention(spans, use != Use::kTraining, shape.window)),
        scale_(static_cast<float>(shape.score_scale())) {}

  Kept forward(const QueriesKeysValues& in, Tensor& out) const override {
    const Tensor log_totals = in.q.new_empty({in.q.size(0), in.q.size(1)});
    cpu::attend(input(in), floats(out), floats(log_totals));
    return {log_totals};
  }

  void backward(const QueriesKeysValues& in, const Tensor& out, const Kept& kept, const Tensor& d_out,
                const QueriesKeysValues& d_in) const override {
    cpu::attend_backward(input(in), floats(out), floats(kept.front()), floats(d_out),
                         {floats(d_in.q), floats(d_in.k), floats(d_in.v)});
  }

 private:
  cpu::Attention input(const QueriesKeysValues& in) const {
    return {bundles_,
            in.k.size(0),
            in.q.size(1),
            in.k.size(1),
            in.k.size(2),
            floats(in.q),
            in.k.const_data_ptr<float>(),
            in.v.const_data_ptr<float>(),
            in.k.stride(0),
            in.k.stride(1),
            scale_};
  }

  std::vector<cpu::Bundle> bundles_;
  float scale_;
};

class VectorKernels final : public Kernels {
 public:
  explicit VectorKernels(Products products) : products_(products) {}

  bool keeps_linear_inputs() const override { return false; }

  Kept linear(const Tensor& x, Projections projections, const AdapterRows& adapters) const override {
    return vector_linear(x, projections, adapters.ranges, false, products_);
  }

  void linear_backward(const Tensor& x, Projections projections, const AdapterRows& adapters, const Kept& kept,
                       const Tensor& d_x) const override {
    vector_linear_backward(x, projections, adapters.only(), kept, d_x, products_);
  }

  Kept add_linear(const Tensor& x, Projection projection, const AdapterRows& adapters, const Tensor& residual,
                  const Norm* next) const override {
    for_rows(residual, [from = floats(residual), to = floats(projection.out)](int64_t row, int64_t n) {
      std::copy_n(from + row * n, n, to + row * n);
    });
    Kept kept = vector_linear(x, {&projection, 1}, adapters.ranges, true, products_);
    if (next != nullptr) rms_norm(projection.out, *next);
    return kept;
  }

  void grouped_linear(const Tensor& x, Groups groups, GroupedProjections projections) const override {
    vector_grouped_linear(x, groups, projections, products_);
  }

  void grouped_linear_backward(Groups groups, GroupedProjections projections, const Tensor& d_x) const override {
    vector_grouped_linear_backward(groups, projections, d_x, products_);
  }

  void grouped_gradients(const Tensor& x, Groups groups, GroupedProjections projections) const override {
    vector_grouped_gradients(x, groups, projections);
  }

  void copy_rows(const Tensor& from, const Tensor& from_rows, const Tensor& to, const Tensor& to_rows) const override {
    for_rows(from_rows.size(0), from.size(1),
             [in = floats(from), out = floats(to), source = indices(from_rows),
              target = to_rows.defined() ? indices(to_rows) : nullptr](int64_t row, int64_t n) {
               std::copy_n(in + source[row] * n, n, out + (target != nullptr ? target[row] : row) * n);
             });
  }

  void sum_rows(const Tensor& x, const Tensor& rows, const Tensor& weights, const Tensor& out) const override {
    for_rows(out, [count = rows.size(1), in = floats(x), source = indices(rows), w = floats(weights), to = floats(out)](
                      int64_t row, int64_t n) {
      for (int64_t i = row * count; i < (row + 1) * count; ++i) {
        (i == row * count ? cpu::scale : cpu::add_scaled)(n, w[i], in + source[i] * n, to + row * n);
      }
    });
  }

  Tensor dot_rows(const Tensor& x, const Tensor& y) const override {
    Tensor out = x.new_empty({x.size(0)});
    for_rows(x, [a = floats(x), b = floats(y), to = floats(out)](int64_t row, int64_t n) {
      to[row] = cpu::dot(n, a + row * n, b + row * n);
    });
    return out;
  }

  void convolve(const Tensor& x, const Tensor& taps, const Parameter& filter, const Tensor& out) const override {
    const Tensor weights = wide_filter(filter);
    for_rows(out, [count = taps.size(1), rows = indices(taps), in = floats(x), w = floats(weights), to = floats(out)](
                      int64_t row, int64_t n) {
      cpu::convolve(n, {std::span(rows + row * count, count), in, w, n}, to + row * n);
    });
  }

  // Tokens share their inputs, so the tasks are strips of columns.
  void convolve_backward(const Tensor& x, const Tensor& taps, const Parameter& filter, const Tensor& d_out,
                         const Tensor& d_x) const override {
    static constexpr int64_t kStrip = 512;
    const Tensor weights = wide_filter(filter), d_weights = weights.new_zeros(weights.sizes());
    const int64_t width = x.size(1), count = taps.size(1);
    parallel_for((width + kStrip - 1) / kStrip, [&](int64_t task) {
      const int64_t first = task * kStrip, n = std::min(kStrip, width - first);
      const float *in = floats(x) + first, *w = floats(weights) + first, *d = floats(d_out) + first;
      float *to = floats(d_x) + first, *d_w = filter.grad.defined() ? floats(d_weights) + first : nullptr;
      const int64_t* rows = indices(taps);
      for (int64_t row = 0; row < x.size(0); ++row) std::fill_n(to + row * width, n, 0.0F);
      for (int64_t row = 0; row < taps.size(0); ++row) {
        cpu::convolve_backward(n, {std::span(rows + row * count, count), in, w, width}, d + row * width, to, d_w);
      }
    });
    if (filter.grad.defined()) by_tap(filter.grad).add_(d_weights);
  }

  void delta_rule(const DeltaRule& rule, const Tensor& cells, const Tensor& out) const override {
    cpu::delta_rule({rule.spec, rule.trees, values_of(rule.in), kLengthEpsilon},
                    cells.defined() ? floats(cells) : nullptr, floats(out));
  }

  void delta_rule_backward(const DeltaRule& rule, const Tensor& d_out, const DeltaInputs& d_in) const override {
    cpu::delta_rule_backward({rule.spec, rule.trees, values_of(rule.in), kLengthEpsilon}, floats(d_out),
                             values_of(d_in));
  }

  void rms_norm(const Tensor& x, const Norm& norm) const override {
    const auto& [weight, epsilon, out, offset] = norm;
    for_rows(x, [epsilon = norm.epsilon, in = floats(x), w = widened(norm), to = floats(out)](int64_t row, int64_t n) {
      cpu::rms_norm(n, in + row * n, w, static_cast<float>(epsilon), to + row * n);
    });
  }

  void rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& d_x) const override {
    const auto& [weight, epsilon, d_out, offset] = norm;
    if (weight.grad.defined()) {
      const Tensor unit = at::empty(x.sizes(), x.options());
      rms_norm(x, {{weight.grad.new_ones(weight.grad.sizes())}, epsilon, unit});
      weight.grad.add_(unit.mul_(d_out).view({-1, x.size(-1)}).sum(0));
    }
    for_rows(x, [epsilon = norm.epsilon, in = floats(x), w = widened(norm), d = floats(d_out), to = floats(d_x)](
                    int64_t row, int64_t n) {
      cpu::rms_norm_backward(n, in + row * n, w, static_cast<float>(epsilon), d + row * n, to + row * n);
    });
  }

  void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool opposite) const override {
    const Tensor turn = opposite ? sin.neg() : sin;
    for_rows(x, [heads = x.size(1), pairs = cos.size(1), data = floats(x), c = floats(cos), s = floats(turn)](
                    int64_t row, int64_t n) {
      const int64_t angles = row / heads * pairs;
      cpu::rotate(pairs, c + angles, s + angles, data + row * n);
    });
  }

  void put_rows(const Tensor& x, const Tensor& slots, const Tensor& to) const override {
    auto store = to.accessor<float, 3>();
    for_rows(x, [&store, heads = x.size(1), from = floats(x), slot = slots.const_data_ptr<int64_t>()](int64_t row,
                                                                                                      int64_t n) {
      std::copy_n(from + row * n, n, store[slot[row / heads]][row % heads].data());
    });
  }

  void glu(Activation activation, const Tensor& gate, const Tensor& up, const Tensor& out) const override {
    for_rows(gate, [activation, g = floats(gate), u = floats(up), to = floats(out)](int64_t row, int64_t n) {
      cpu::glu(activation, n, g + row * n, u + row * n, to + row * n);
    });
  }

  void glu_backward(Activation activation, const Tensor& gate, const Tensor& up, const Tensor& d_out) const override {
    for_rows(gate, [activation, g = floats(gate), u = floats(up), d = floats(d_out)](int64_t row, int64_t n) {
      cpu::glu_backward(activation, n, d + row * n, g + row * n, u + row * n);
    });
  }

  std::unique_ptr<Attention> attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                       Attention::Use use) const override {
    return std::make_unique<BundledAttention>(shape, spans, use);
  }

  SoftmaxStats softmax(const Tensor& rows, double scale) const override {
    SoftmaxStats out{at::empty({rows.size(0)}, rows.options()), at::empty({rows.size(0)}, rows.options())};
    for_rows(rows, [scale, data = floats(rows), log_normalizer = floats(out.log_normalizer),
                    entropy = floats(out.entropy)](int64_t row, int64_t n) {
      const cpu::SoftmaxStats stats = cpu::softmax(n, static_cast<float>(scale), data + row * n);
      log_normalizer[row] = stats.log_normalizer;
      entropy[row] = stats.entropy;
    });
    return out;
  }

 private:
  Products products_;
};

}  // namespace

const Kernels& vector_kernels(bool bf16) {
  static const VectorKernels exact(Products::kF32), rounding(Products::kBF16);
  return bf16 && cpu::has_bf16_products() ? rounding : exact;
}

}  // namespace noria::model
