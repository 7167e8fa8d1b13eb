#include "noria/model/cpu/direct.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/direct.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

template <int Rows, int Vectors, class D>
HWY_NOINLINE void direct_tile(int64_t depth, const Matrix& a, const float* left, const Matrix& b, const float* right,
                              const Output& c, float* out) {
  const D d;
  constexpr int64_t kStep = hn::MaxLanes(D());
  const int64_t down = a.row_stride, across = a.column_stride, next = b.row_stride;
  hn::Vec<D> sums[Rows][Vectors];
#pragma GCC unroll 12
  for (int i = 0; i < Rows * Vectors; ++i) {
    sums[i / Vectors][i % Vectors] =
        c.accumulate ? hn::LoadU(d, out + i / Vectors * c.row_stride + i % Vectors * kStep) : hn::Zero(d);
  }
#pragma GCC unroll 2
  for (; depth > 0; --depth, left += across, right += next) {
    hn::Vec<D> values[Vectors];
#pragma GCC unroll 2
    for (int j = 0; j < Vectors; ++j) values[j] = hn::LoadU(d, right + j * kStep);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const auto factor = hn::Set(d, left[i * down]);
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) sums[i][j] = hn::MulAdd(factor, values[j], sums[i][j]);
    }
  }
  const int64_t out_stride = c.row_stride;
#pragma GCC unroll 12
  for (int i = 0; i < Rows * Vectors; ++i) {
    hn::StoreU(sums[i / Vectors][i % Vectors], d, out + i / Vectors * out_stride + i % Vectors * kStep);
  }
}

// Does the columns from `first` on that fill tiles of this width, and returns where they end.
template <int Vectors, class D>
int64_t direct_columns(int64_t m, int64_t first, int64_t n, int64_t k, const Matrix& a, const Matrix& b,
                       const Output& c) {
  for (constexpr int64_t kWidth = Vectors * hn::MaxLanes(D()); first + kWidth <= n; first += kWidth) {
    for (int64_t i = 0, rows = 0; i < m; i += rows) {
      // Two tiles of four rows keep the multipliers busier than one of six and one of two.
      const int64_t left = m - i;
      rows = left >= 6 && left != 8 ? 6 : left >= 4 ? 4 : left >= 2 ? 2 : 1;
      const auto tile = rows == 6   ? direct_tile<6, Vectors, D>
                        : rows == 4 ? direct_tile<4, Vectors, D>
                        : rows == 2 ? direct_tile<2, Vectors, D>
                                    : direct_tile<1, Vectors, D>;
      tile(k, a, static_cast<const float*>(a.data) + i * a.row_stride, b, static_cast<const float*>(b.data) + first, c,
           c.data + i * c.row_stride + first);
    }
  }
  return first;
}

}  // namespace

int64_t vector_lanes() { return kLanes; }

void direct_product(int64_t m, int64_t n, int64_t k, const Matrix& a, const Matrix& b, const Output& c) {
  const int64_t panels = direct_columns<2, Wide>(m, 0, n, k, a, b, c);
  direct_columns<1, Single>(m, direct_columns<1, Wide>(m, panels, n, k, a, b, c), n, k, a, b, c);
}

void copy_transposed(int64_t rows, int64_t columns, const float* from, int64_t from_stride, float* to,
                     int64_t to_stride) {
  transpose(rows, columns, from, from_stride, to, to_stride, false);
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(vector_lanes);
HWY_EXPORT(direct_product);
HWY_EXPORT(copy_transposed);

std::int64_t vector_lanes() { return HWY_DYNAMIC_DISPATCH(vector_lanes)(); }
void direct_product(std::int64_t m, std::int64_t n, std::int64_t k, const Matrix& a, const Matrix& b, const Output& c) {
  HWY_DYNAMIC_DISPATCH(direct_product)(m, n, k, a, b, c);
}
void copy_transposed(std::int64_t rows, std::int64_t columns, const float* from, std::int64_t from_stride, float* to,
                     std::int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(copy_transposed)(rows, columns, from, from_stride, to, to_stride);
}

}  // namespace noria::model::cpu
#endif
