#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>

#include "noria/base/parallel.h"
#include "noria/model/cpu/attention.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/rows.h"
#include "noria/model/cpu/scratch.h"
#include "noria/model/kernels.h"
#include "noria/model/vector_linear.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

// Calls body(row, width) for each row of x, taking the last dimension as the row.
template <class Body>
void for_rows(const Tensor& x, const Body& body) {
  constexpr int64_t kTaskFloats = 12 * 1024;
  const int64_t width = x.size(-1);
  const int64_t rows = x.numel() / width;
  const int64_t band = std::max<int64_t>(1, kTaskFloats / width);
  const auto run = [&](int64_t task) {
    for (int64_t row = task * band; row < std::min(rows, (task + 1) * band); ++row) body(row, width);
  };
  parallel_for((rows + band - 1) / band, std::cref(run));
}

// Valid until this thread's next call.
const float* widened(const Tensor& weight) {
  if (weight.scalar_type() == at::kFloat) return floats(weight);
  thread_local cpu::Scratch scratch;
  float* wide = scratch.floats(weight.numel());
  if (weight.scalar_type() == at::kHalf) {
    std::copy_n(weight.const_data_ptr<at::Half>(), weight.numel(), wide);
  } else {
    std::copy_n(weight.const_data_ptr<at::BFloat16>(), weight.numel(), wide);
  }
  return wide;
}

class BundledAttention final : public Attention {
 public:
  BundledAttention(std::span<const AttentionSpan> spans, Use use)
      : bundles_(cpu::plan_attention(spans, use != Use::kTraining)) {}

  Kept forward(const QueriesKeysValues& in, Tensor& out) const override {
    cpu::attend(input(in), floats(out));
    return {};
  }

  void backward(const QueriesKeysValues& in, const Tensor& /*out*/, const Kept& /*kept*/, const Tensor& d_out,
                const QueriesKeysValues& d_in) const override {
    cpu::attend_backward(input(in), floats(d_out), {floats(d_in.q), floats(d_in.k), floats(d_in.v)});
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
            in.k.stride(1)};
  }

  std::vector<cpu::Bundle> bundles_;
};

class VectorKernels final : public Kernels {
 public:
  explicit VectorKernels(Products products) : products_(products) {}

  bool keeps_linear_inputs() const override { return false; }

  Kept linear(const Tensor& x, Projections projections, const AdapterRows& adapters) const override {
    vector_linear(x, projections, adapters.ranges, false, products_);
    return {};
  }

  void linear_backward(const Tensor& x, Projections projections, const AdapterRows& adapters, const Kept& /*kept*/,
                       const Tensor& d_x) const override {
    vector_linear_backward(x, projections, adapters.only(), d_x, products_);
  }

  Kept add_linear(const Tensor& x, Projection projection, const AdapterRows& adapters, const Tensor& residual,
                  const Norm* next) const override {
    for_rows(residual, [from = floats(residual), to = floats(projection.out)](int64_t row, int64_t n) {
      std::copy_n(from + row * n, n, to + row * n);
    });
    vector_linear(x, {&projection, 1}, adapters.ranges, true, products_);
    if (next != nullptr) rms_norm(projection.out, *next);
    return {};
  }

  void rms_norm(const Tensor& x, const Norm& norm) const override {
    const auto& [weight, epsilon, out] = norm;
    for_rows(x, [epsilon, in = floats(x), w = widened(weight.value), to = floats(out)](int64_t row, int64_t n) {
      cpu::rms_norm(n, in + row * n, w, static_cast<float>(epsilon), to + row * n);
    });
  }

  void rms_norm_backward(const Tensor& x, const Norm& norm, const Tensor& d_x) const override {
    const auto& [weight, epsilon, d_out] = norm;
    if (weight.grad.defined()) {
      const Tensor unit = at::empty(x.sizes(), x.options());
      rms_norm(x, {{weight.grad.new_ones(weight.grad.sizes())}, epsilon, unit});
      weight.grad.add_(unit.mul_(d_out).view({-1, x.size(-1)}).sum(0));
    }
    for_rows(x, [epsilon, in = floats(x), w = widened(weight.value), d = floats(d_out), to = floats(d_x)](int64_t row,
                                                                                                          int64_t n) {
      cpu::rms_norm_backward(n, in + row * n, w, static_cast<float>(epsilon), d + row * n, to + row * n);
    });
  }

  void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool opposite) const override {
    const Tensor turn = opposite ? sin.neg() : sin;
    for_rows(x, [heads = x.size(1), data = floats(x), c = floats(cos), s = floats(turn)](int64_t row, int64_t n) {
      const int64_t angles = row / heads * (n / 2);
      cpu::rotate(n / 2, c + angles, s + angles, data + row * n);
    });
  }

  void put_rows(const Tensor& x, const Tensor& slots, const Tensor& to) const override {
    auto store = to.accessor<float, 3>();
    for_rows(x, [&store, heads = x.size(1), from = floats(x), slot = slots.const_data_ptr<int64_t>()](int64_t row,
                                                                                                      int64_t n) {
      std::copy_n(from + row * n, n, store[slot[row / heads]][row % heads].data());
    });
  }

  void swiglu(const Tensor& gate, const Tensor& up, const Tensor& out) const override {
    for_rows(gate, [g = floats(gate), u = floats(up), to = floats(out)](int64_t row, int64_t n) {
      cpu::swiglu(n, g + row * n, u + row * n, to + row * n);
    });
  }

  void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& d_out) const override {
    for_rows(gate, [g = floats(gate), u = floats(up), d = floats(d_out)](int64_t row, int64_t n) {
      cpu::swiglu_backward(n, d + row * n, g + row * n, u + row * n);
    });
  }

  std::unique_ptr<Attention> attention(const HeadShape& /*shape*/, std::span<const AttentionSpan> spans,
                                       Attention::Use use) const override {
    return std::make_unique<BundledAttention>(spans, use);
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
