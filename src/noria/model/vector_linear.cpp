#include "noria/model/vector_linear.h"

#include <algorithm>
#include <utility>

#include "noria/base/parallel.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/scratch.h"

namespace noria::model {
namespace {

using at::Tensor;
using cpu::Matrix;
using std::int64_t;

constexpr float kOne = 1;

// A contiguous tensor, with everything but its first dimension as a row.
Matrix matrix(const Tensor& x) {
  const cpu::Element element = x.scalar_type() == at::kBFloat16 ? cpu::Element::kBF16
                               : x.scalar_type() == at::kHalf   ? cpu::Element::kF16
                                                                : cpu::Element::kF32;
  TORCH_INTERNAL_ASSERT(x.is_cpu() && x.is_contiguous());
  return {x.const_data_ptr(), x.numel() / x.size(0), 1, element};
}

Matrix from_row(Matrix x, int64_t row) {
  x.data = static_cast<const char*>(x.data) + row * x.row_stride * (x.element == cpu::Element::kF32 ? 4 : 2);
  return x;
}

Matrix matrix(const ExpertWeight& weight) {
  Matrix all = matrix(weight.of->value);
  all.row_stride = weight.of->value.size(-1);
  return from_row(all, weight.first_row);
}

// Activations as the left operands of products with weights.
class Operands {
 public:
  // There is room for `count` values, until this thread makes another.
  Operands(Products products, int64_t count) {
    thread_local cpu::Scratch scratch;
    if (products == Products::kBF16) next_ = reinterpret_cast<std::uint16_t*>(scratch.floats(count / 2));
  }

  Matrix of(const Tensor& x) {
    const Matrix exact = matrix(x);
    if (next_ == nullptr || exact.row_stride % 2 != 0) return exact;
    static constexpr int64_t kRun = 64L * 1024;
    const std::span from(floats(x), x.numel());
    parallel_for((from.size() + kRun - 1) / kRun, [&from, this](int64_t task) {
      cpu::round_to_bf16(std::min(kRun, std::ssize(from) - task * kRun), &from[task * kRun], next_ + task * kRun);
    });
    return {std::exchange(next_, next_ + from.size()), exact.row_stride, 1, cpu::Element::kBF16};
  }

 private:
  std::uint16_t* next_ = nullptr;
};

// Collects sums for one parallel loop, in memory that it keeps.
class Sums {
 public:
  void start(int64_t columns, const cpu::Output& out, const cpu::Term& first) {
    sums_.push_back({columns, out, {}});
    starts_.push_back(terms_.size());
    add(first);
  }
  void add(const cpu::Term& term) { terms_.push_back(term); }
  void clear() {
    sums_.clear();
    starts_.clear();
    terms_.clear();
  }

  void compute() {
    starts_.push_back(terms_.size());
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      sums_[i].terms = std::span(terms_).subspan(starts_[i], starts_[i + 1] - starts_[i]);
    }
    cpu::gemm(sums_);
  }

 private:
  std::vector<cpu::Sum> sums_;
  std::vector<std::size_t> starts_;
  std::vector<cpu::Term> terms_;
};

// The products that need the adapters' narrow ones, and those narrow ones.
class TwoLoops {
 public:
  // There is room for `narrow_floats` of results.
  static TwoLoops& fresh(int64_t narrow_floats) {
    thread_local TwoLoops loops;
    loops.narrow_.clear();
    loops.wide.clear();
    loops.scaled_.clear();
    loops.next_ = loops.scratch_.floats(narrow_floats);
    return loops;
  }

  // Where scale * x[rows, width] factor[rank, width]^T will lie, which is `out` if that is given.
  Matrix narrow(const float* x, int64_t rows, const Parameter& factor, const Adapter& adapter, float* out = nullptr) {
    const int64_t rank = factor.value.size(0), width = factor.value.size(1);
    if (out == nullptr) out = std::exchange(next_, next_ + rows * rank);
    narrow_.start(rank, {out, rank}, {rows, width, {x, width, 1}, matrix(factor.value).transposed()});
    scaled_.emplace_back(std::span(out, rows * rank), static_cast<float>(adapter.scale()));
    return {out, rank, 1};
  }

  void compute() {
    narrow_.compute();
    for (const auto& [values, scale] : scaled_) {
      for (float& value : values) value *= scale;
    }
    wide.compute();
  }

  Sums wide;

 private:
  Sums narrow_;
  std::vector<std::pair<std::span<float>, float>> scaled_;
  cpu::Scratch scratch_;
  float* next_ = nullptr;
};

}  // namespace

Kept vector_linear(const Tensor& x, std::span<const Kernels::Projection> projections,
                   std::span<const AdapterRange> adapters, bool accumulate, Products products) {
  const int64_t rows = x.size(0), width = x.numel() / rows;
  int64_t narrow_floats = 0;
  for (const AdapterRange& range : adapters) narrow_floats += range.rows * range.adapter->options.r;
  TwoLoops& loops = TwoLoops::fresh(narrow_floats * std::ssize(projections));
  const Matrix input = Operands(products, x.numel()).of(x);
  Kept kept;
  for (const auto& [layer, out] : projections) {
    const int64_t columns = layer.weight->value.size(0);
    loops.wide.start(columns, {floats(out), columns, accumulate},
                     {rows, width, input, matrix(layer.weight->value).transposed()});
    if (layer.bias != nullptr) loops.wide.add({rows, 1, {&kOne, 0, 1}, matrix(layer.bias->value)});
    for (const auto& [adapter, first, count] : adapters) {
      const auto& factors = adapter->factors[layer.index];
      if (!factors) continue;
      float* keeps =
          factors->a.grad.defined() ? floats(kept.emplace_back(x.new_empty({count, adapter->options.r}))) : nullptr;
      const Matrix low = loops.narrow(floats(x) + first * width, count, factors->a, *adapter, keeps);
      loops.wide.add({count, adapter->options.r, low, matrix(factors->b_transposed.value), first});
    }
  }
  loops.compute();
  return kept;
}

void vector_linear_backward(const Tensor& x, std::span<const Kernels::Projection> projections, const Adapter* adapter,
                            const Kept& kept, const Tensor& d_x, Products products) {
  const int64_t rows = x.size(0), width = x.numel() / rows, rank = adapter ? adapter->options.r : 0;
  TwoLoops& loops = TwoLoops::fresh(2 * rows * rank * std::ssize(projections));
  int64_t outputs = 0;
  for (const Kernels::Projection& projection : projections) outputs += projection.out.numel();
  Operands operands(products, outputs);
  // Adds left^T right to a gradient.
  std::vector<std::pair<const Tensor*, cpu::Term>> gradients;
  const auto add_to = [&](const Tensor& grad, const Matrix& left, const Tensor& right) {
    gradients.emplace_back(&grad, cpu::Term{grad.size(0), rows, left.transposed(), matrix(right)});
  };
  auto low = kept.begin();
  for (bool first = true; const auto& [layer, d_out] : projections) {
    const cpu::Term through_weight{rows, layer.weight->value.size(0), operands.of(d_out), matrix(layer.weight->value)};
    if (std::exchange(first, false)) {
      loops.wide.start(width, {floats(d_x), width}, through_weight);
    } else {
      loops.wide.add(through_weight);
    }
    if (layer.weight->grad.defined()) add_to(layer.weight->grad, matrix(d_out), x);
    if (layer.bias != nullptr && layer.bias->grad.defined()) layer.bias->grad.add_(d_out.flatten(1).sum(0));
    if (adapter == nullptr) continue;
    const auto& factors = adapter->factors[layer.index];
    if (!factors) continue;
    const Matrix d_low = loops.narrow(floats(d_out), rows, factors->b_transposed, *adapter);
    loops.wide.add({rows, rank, d_low, matrix(factors->a.value)});
    if (!factors->a.grad.defined()) continue;
    add_to(factors->a.grad, d_low, x);
    add_to(factors->b_transposed.grad,
           kept.empty() ? loops.narrow(floats(x), rows, factors->a, *adapter) : matrix(*low++), d_out);
  }
  for (const auto& [grad, term] : gradients)
    loops.wide.start(grad->size(1), {floats(*grad), grad->size(1), true}, term);
  loops.compute();
}

void vector_grouped_linear(const Tensor& x, Kernels::Groups groups, Kernels::GroupedProjections projections,
                           Products products) {
  Sums& sums = TwoLoops::fresh(0).wide;
  const Matrix input = Operands(products, x.numel()).of(x);
  for (std::size_t i = 0; i + 1 < groups.size(); ++i) {
    for (const auto& [experts, out] : projections) {
      const int64_t rows = groups[i + 1] - groups[i], columns = out.size(1);
      if (rows == 0) continue;
      sums.start(columns, {floats(out) + groups[i] * columns, columns},
                 {rows, x.size(1), from_row(input, groups[i]), matrix(experts[i]).transposed()});
    }
  }
  sums.compute();
}

void vector_grouped_linear_backward(Kernels::Groups groups, Kernels::GroupedProjections projections, const Tensor& d_x,
                                    Products products) {
  Sums& sums = TwoLoops::fresh(0).wide;
  Operands operands(products, std::ssize(projections) * projections.begin()->out.numel());
  std::vector<Matrix> d_outs;
  for (const Kernels::GroupedProjection& projection : projections) d_outs.push_back(operands.of(projection.out));
  const int64_t width = d_x.size(1);
  for (std::size_t i = 0; i + 1 < groups.size(); ++i) {
    for (std::size_t j = 0; j < d_outs.size() && groups[i] < groups[i + 1]; ++j) {
      const ExpertWeight& weight = projections.begin()[j].experts[i];
      const cpu::Term term{groups[i + 1] - groups[i], weight.rows, from_row(d_outs[j], groups[i]), matrix(weight)};
      j == 0 ? sums.start(width, {floats(d_x) + groups[i] * width, width}, term) : sums.add(term);
    }
  }
  sums.compute();
}

void vector_grouped_gradients(const Tensor& x, Kernels::Groups groups, Kernels::GroupedProjections projections) {
  Sums& sums = TwoLoops::fresh(0).wide;
  const int64_t width = x.size(1);
  for (std::size_t i = 0; i + 1 < groups.size(); ++i) {
    for (const auto& [experts, d_out] : projections) {
      if (groups[i] == groups[i + 1]) continue;
      sums.start(width, {floats(experts[i].of->grad) + experts[i].first_row * width, width, true},
                 {experts[i].rows, groups[i + 1] - groups[i], from_row(matrix(d_out), groups[i]).transposed(),
                  from_row(matrix(x), groups[i])});
    }
  }
  sums.compute();
}

}  // namespace noria::model
