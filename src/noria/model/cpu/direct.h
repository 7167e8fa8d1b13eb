#pragma once

#include <cstdint>

#include "noria/model/cpu/gemm.h"

namespace noria::model::cpu {

// The columns that a vector holds. Those past a multiple of it are computed one at a time.
std::int64_t vector_lanes();

// c[m, n] (+)= a[m, k] b[k, n] in fp32, on the calling thread. Nothing is packed, which suits operands that are in the
// cache. `b` is row-major.
void direct_product(std::int64_t m, std::int64_t n, std::int64_t k, const Matrix& a, const Matrix& b, const Output& c);

// to[c, r] = from[r, c]
void copy_transposed(std::int64_t rows, std::int64_t columns, const float* from, std::int64_t from_stride, float* to,
                     std::int64_t to_stride);

}  // namespace noria::model::cpu
