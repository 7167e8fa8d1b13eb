#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "noria/base/parallel.h"
#include "noria/model/cpu/attention.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/rows.h"
#include "noria/model/kernels.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

float* floats(const Tensor& x) {
  TORCH_INTERNAL_ASSERT(x.is_cpu() && x.is_contiguous());
  return x.data_ptr<float>();
}

cpu::Matrix matrix(const Tensor& x) {
  // ATen leaves the stride of a dimension of size 1 arbitrary.
  const bool row_major = x.stride(1) == 1 || x.size(1) == 1;
  TORCH_INTERNAL_ASSERT(x.is_cpu() && (row_major || x.stride(0) == 1 || x.size(0) == 1));
  const cpu::Element element = x.scalar_type() == at::kBFloat16 ? cpu::Element::kBF16
                               : x.scalar_type() == at::kHalf   ? cpu::Element::kF16
                                                                : cpu::Element::kF32;
  return {x.const_data_ptr(), row_major ? x.stride(0) : 1, row_major ? 1 : x.stride(1), element};
}

// Calls body(row, width) for each row of x, taking the last dimension as the row.
template <class Body>
void for_rows(const Tensor& x, const Body& body) {
  constexpr int64_t kTaskFloats = 32 * 1024;
  const int64_t width = x.size(-1);
  const int64_t rows = x.numel() / width;
  const int64_t band = std::max<int64_t>(1, kTaskFloats / width);
  parallel_for((rows + band - 1) / band, [&](int64_t task) {
    for (int64_t row = task * band; row < std::min(rows, (task + 1) * band); ++row) body(row, width);
  });
}

cpu::Attention attention(std::span<const AttentionSpan> spans, const Tensor& queries, const Tensor& keys,
                         const Tensor& values) {
  return {spans, queries.size(1), keys.size(1), keys.size(2), floats(queries), floats(keys), floats(values)};
}

class VectorKernels final : public Kernels {
 public:
  void matmul(const Tensor& a, const Tensor& b, const Tensor& out, bool accumulate) const override {
    TORCH_INTERNAL_ASSERT(a.scalar_type() == at::kFloat && a.size(1) == b.size(0) && a.size(0) == out.size(0) &&
                          b.size(1) == out.size(1));
    cpu::gemm(a.size(0), b.size(1), a.size(1), matrix(a), matrix(b), {floats(out), out.size(1), accumulate});
  }

  Tensor rms_norm(const Tensor& x, const Tensor& weight, double epsilon) const override {
    Tensor out = at::empty_like(x);
    const Tensor wide = weight.to(at::kFloat);
    for_rows(x, [epsilon, in = floats(x), w = floats(wide), to = floats(out)](int64_t row, int64_t n) {
      cpu::rms_norm(n, in + row * n, w, static_cast<float>(epsilon), to + row * n);
    });
    return out;
  }

  Tensor rms_norm_backward(const Tensor& x, const Tensor& weight, double epsilon, const Tensor& d_out) const override {
    Tensor d_x = at::empty_like(x);
    const Tensor wide = weight.to(at::kFloat);
    for_rows(x,
             [epsilon, in = floats(x), w = floats(wide), d = floats(d_out), to = floats(d_x)](int64_t row, int64_t n) {
               cpu::rms_norm_backward(n, in + row * n, w, static_cast<float>(epsilon), d + row * n, to + row * n);
             });
    return d_x;
  }

  void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin) const override {
    for_rows(x, [heads = x.size(1), data = floats(x), c = floats(cos), s = floats(sin)](int64_t row, int64_t n) {
      const int64_t angles = row / heads * (n / 2);
      cpu::rotate(n / 2, c + angles, s + angles, data + row * n);
    });
  }

  Tensor swiglu(const Tensor& gate, const Tensor& up) const override {
    Tensor out = at::empty_like(gate);
    for_rows(gate, [g = floats(gate), u = floats(up), to = floats(out)](int64_t row, int64_t n) {
      cpu::swiglu(n, g + row * n, u + row * n, to + row * n);
    });
    return out;
  }

  void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& d_out) const override {
    for_rows(gate, [g = floats(gate), u = floats(up), d = floats(d_out)](int64_t row, int64_t n) {
      cpu::swiglu_backward(n, d + row * n, g + row * n, u + row * n);
    });
  }

  Tensor attend(std::span<const AttentionSpan> spans, const Tensor& queries, const Tensor& keys,
                const Tensor& values) const override {
    Tensor out = at::empty_like(queries);
    cpu::attend(attention(spans, queries, keys, values), floats(out));
    return out;
  }

  AttentionGradients attend_backward(std::span<const AttentionSpan> spans, const Tensor& queries, const Tensor& keys,
                                     const Tensor& values, const Tensor& d_out) const override {
    const int64_t parts = (2 * static_cast<int64_t>(thread_count()) + keys.size(1) - 1) / keys.size(1);
    const Tensor d_queries = at::empty_like(queries);
    const Tensor copies = at::zeros({parts, 2, keys.size(0), keys.size(1), keys.size(2)}, keys.options());
    cpu::attend_backward(attention(spans, queries, keys, values), floats(d_out),
                         {floats(d_queries), floats(copies), floats(copies) + keys.numel(), parts, 2 * keys.numel()});
    const Tensor sums = copies.sum(0);
    return {d_queries, sums[0], sums[1]};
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
};

}  // namespace

const Kernels& vector_kernels() {
  static const VectorKernels kernels;
  return kernels;
}

}  // namespace noria::model
