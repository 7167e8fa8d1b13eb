#pragma once

#include <cstdint>
#include <span>

// Matrix products with fp32 sums. A 16-bit right operand is widened on its way to the cache. Weights stay in their
// checkpoint layout, so one copy serves forward, backward and weight updates.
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

// Whether this CPU multiplies bf16 values without widening them.
bool has_bf16_products();
// To the nearest. Needs has_bf16_products().
void round_to_bf16(std::int64_t n, const float* from, std::uint16_t* to);

// a[rows, depth] b[depth, columns], which belongs at `first_row` of a sum. `a` is fp32. With has_bf16_products() it may
// be bf16 and row-major, if `b` is bf16 too, and the depth and the strides across it are even.
struct Term {
  std::int64_t rows;
  std::int64_t depth;
  Matrix a;
  Matrix b;
  std::int64_t first_row = 0;
};

// out = the sum of the terms, or += if out.accumulate. The first term covers every row.
struct Sum {
  std::int64_t columns;
  Output out;
  std::span<const Term> terms;
};

// Computes sums that do not overlap in one parallel loop. A thread adds all the terms of a block while that block is in
// its cache. The result does not depend on the thread count.
void gemm(std::span<const Sum> sums);

// c[m, n] (+)= a[m, k] b[k, n], on the calling thread.
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, const Matrix& a, const Matrix& b, const Output& c);

}  // namespace noria::model::cpu
