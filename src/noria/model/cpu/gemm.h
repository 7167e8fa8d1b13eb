#pragma once

#include <cstdint>

namespace noria::model::cpu {

enum class Element { kF32, kBF16, kF16 };

// A view in which one of the two strides, counted in elements, is 1.
struct Matrix {
  const void* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
  Element element = Element::kF32;

  Matrix transposed() const { return {data, column_stride, row_stride, element}; }
};

struct Output {
  float* data;
  std::int64_t row_stride;
  bool accumulate = false;
};

// c[m, n] = a[m, k] b[k, n], or += if c.accumulate. `a` is fp32 and sums are fp32; a 16-bit `b` is widened on the way
// to the registers. Weights stay in their checkpoint layout, so one copy serves forward, backward and weight updates.
// Threaded when large, except inside another parallel_for. The result does not depend on the thread count.
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, const Matrix& a, const Matrix& b, const Output& c);

}  // namespace noria::model::cpu
