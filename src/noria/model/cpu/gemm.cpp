#include "noria/model/cpu/gemm.h"

#include <algorithm>
#include <functional>

#include "noria/base/parallel.h"
#include "noria/model/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockFloats = 64 * 1024;       // Panels that one task keeps in L2.
constexpr int64_t kPackedFloats = 1024 * 1024;    // Panels packed at a time, for all tasks.
constexpr int64_t kTaskMultiplies = 1024 * 1024;  // Less work than this does not repay another thread.
constexpr int64_t kDotColumns = 4;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The size of the fewest equal parts of at most `limit`, rounded up to a multiple of `unit`.
int64_t even_part(int64_t total, int64_t limit, int64_t unit) {
  return divide_up(divide_up(total, divide_up(total, limit)), unit) * unit;
}

// Runs body(begin, end) over [0, count), in parts that are multiples of `unit`. An item costs `multiplies`.
void split(int64_t count, int64_t unit, int64_t multiplies, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t parts = std::clamp<int64_t>(count * multiplies / kTaskMultiplies, 1, 4 * thread_count());
  const int64_t part = even_part(count, divide_up(count, parts), unit);
  parallel_for(divide_up(count, part), [&](int64_t i) { body(i * part, std::min(count, (i + 1) * part)); });
}

template <class T>
struct View {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;

  View from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// Copies a block to row-major fp32. Only fp32 blocks may be column-major.
template <class T>
HWY_INLINE void pack(int64_t rows, int64_t columns, View<T> from, float* to, int64_t to_stride) {
  if constexpr (std::is_same_v<T, float>) {
    if (from.column_stride != 1) return transpose(columns, rows, from.data, from.column_stride, to, to_stride, false);
  }
  for (int64_t r = 0; r < rows; ++r, to += to_stride) {
    const T* row = from.data + r * from.row_stride;
    for_lanes(columns, [&](auto d, int64_t c) HWY_ATTR { hn::StoreU(load_widened(d, row + c), d, to + c); });
  }
}

// Packed columns of the right operand: panel p starts at data + p * step, and its rows are row_stride apart.
struct Panels {
  const float* data;
  int64_t step;
  int64_t row_stride;
};

template <class T>
Panels pack_panels(int64_t depth, int64_t columns, View<T> right, float* buffer) {
  split(columns, kPanel, depth * 16, [&](int64_t begin, int64_t end) HWY_ATTR {
    if (end % kPanel != 0) std::fill_n(buffer + end / kPanel * kPanel * depth, kPanel * depth, 0.0F);
    // Row-major sources are read in bands, so that each cache line and page is visited once.
    const int64_t band = right.column_stride == 1 ? 8 : depth;
    for (int64_t k = 0; k < depth; k += band) {
      for (int64_t j = begin; j < end; j += kPanel) {
        pack(std::min(band, depth - k), std::min(kPanel, end - j), right.from(k, j), buffer + j * depth + k * kPanel,
             kPanel);
      }
    }
  });
  return {buffer, depth * kPanel, kPanel};
}

struct Target {
  float* data;
  int64_t row_stride;
  int64_t column_stride;
  bool accumulate;

  Target from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, accumulate};
  }
};

template <class T>
void multiply_block(int64_t rows, int64_t columns, int64_t depth, View<T> left, Panels panels, Target out) {
  HWY_ALIGN float tile[kTileRows * kTileStride];
  HWY_ALIGN float sums[kTileRows * kPanel];
  const Ahead nothing{reinterpret_cast<const char*>(tile), 0, 0};
  for (int64_t i = 0; i < rows; i += kTileRows) {
    const int64_t height = std::min(kTileRows, rows - i);
    pack(height, depth, left.from(i, 0), tile, kTileStride);
    for (int64_t r = height; r < kTileRows; ++r) std::fill_n(tile + r * kTileStride, depth, 0.0F);
    Ahead ahead = nothing;
    if (left.column_stride == 1) {
      ahead = {reinterpret_cast<const char*>(left.from(i + height, 0).data), left.row_stride * int64_t{sizeof(T)},
               sizeof(T)};
    }
    for (int64_t j = 0; j < columns; j += kPanel, ahead = nothing) {
      const int64_t width = std::min(kPanel, columns - j);
      const float* panel = panels.data + j / kPanel * panels.step;
      const Target at = out.from(i, j);
      if (at.column_stride == 1 && height == kTileRows && width == kPanel) {
        multiply_tile(depth, tile, panel, panels.row_stride, ahead, at.data, at.row_stride, at.accumulate);
        continue;
      }
      multiply_tile(depth, tile, panel, panels.row_stride, ahead, sums, kPanel, false);
      if (at.column_stride != 1) {
        transpose(height, width, sums, kPanel, at.data, at.column_stride, at.accumulate);
        continue;
      }
      for (int64_t r = 0; r < height; ++r) {
        float* row = at.data + r * at.row_stride;
        for_lanes(width, [&](auto d, int64_t c) HWY_ATTR {
          const auto sum = hn::LoadU(d, sums + r * kPanel + c);
          hn::StoreU(at.accumulate ? hn::Add(sum, hn::LoadU(d, row + c)) : sum, d, row + c);
        });
      }
    }
  }
}

// out[rows, columns] (+)= left[rows, depth] right[depth, columns]: `left` is broadcast and `right` fills the vectors.
template <class L, class R>
void multiply(int64_t rows, int64_t columns, int64_t depth, View<L> left, View<R> right, Target out) {
  thread_local Scratch packed;
  // A column-major tile costs more to pack, so it is shorter and meets more panels.
  const int64_t slab = even_part(depth, left.column_stride == 1 ? kMaxDepth : kMaxDepth / 3, 1);
  const int64_t stripe = even_part(columns, kPackedFloats / slab, kPanel);
  for (int64_t k = 0; k < depth; k += slab, out.accumulate = true) {
    const int64_t deep = std::min(slab, depth - k);
    for (int64_t j = 0; j < columns; j += stripe) {
      const int64_t wide = std::min(stripe, columns - j);
      Panels panels{};
      if constexpr (std::is_same_v<R, float>) {
        const bool few_uses = rows <= 4 * kTileRows && right.column_stride == 1 && wide % kPanel == 0;
        if (few_uses) panels = {right.from(k, j).data, kPanel, right.row_stride};
      }
      if (panels.data == nullptr) panels = pack_panels(deep, wide, right.from(k, j), packed.floats(stripe * slab));
      const int64_t block = even_part(wide, kBlockFloats / deep, kPanel);
      const int64_t tiles = divide_up(rows, kTileRows);
      // The items are the tiles of the first block of panels, then those of the second, and so on.
      split(divide_up(wide, block) * tiles, 1, kTileRows * block * deep, [&](int64_t item, int64_t end) HWY_ATTR {
        while (item < end) {
          const int64_t column = item / tiles * block;
          const int64_t row = item % tiles * kTileRows;
          const int64_t count = std::min(end - item, tiles - item % tiles);
          multiply_block(
              std::min(count * kTileRows, rows - row), std::min(block, wide - column), deep, left.from(row, k),
              {panels.data + column / kPanel * panels.step, panels.step, panels.row_stride}, out.from(row, j + column));
          item += count;
        }
      });
    }
  }
}

template <int Columns, class T>
void dot_columns(int64_t rows, int64_t depth, View<float> x, View<T> w, Target out) {
  constexpr decltype(&dot_tile<1, Columns, T>) kTiles[] = {dot_tile<1, Columns, T>, dot_tile<2, Columns, T>,
                                                           dot_tile<3, Columns, T>};
  for (int64_t r = 0; r < rows; r += 3) {
    kTiles[std::min<int64_t>(3, rows - r) - 1](depth, x.from(r, 0).data, x.row_stride, w.data, w.row_stride,
                                               out.from(r, 0).data, out.row_stride, out.accumulate);
  }
}

// out[rows, columns] (+)= x[rows, depth] w[columns, depth]^T, both row-major.
template <class T>
void dot_products(int64_t rows, int64_t columns, int64_t depth, View<float> x, View<T> w, Target out) {
  constexpr int64_t kBand = 12;
  const auto block = [&](int64_t row, int64_t row_end, int64_t column, int64_t column_end) HWY_ATTR {
    for (; row < row_end; row += kBand) {
      const int64_t band = std::min(kBand, row_end - row);
      int64_t c = column;
      for (; c + kDotColumns <= column_end; c += kDotColumns) {
        dot_columns<kDotColumns>(band, depth, x.from(row, 0), w.from(c, 0), out.from(row, c));
      }
      for (; c < column_end; ++c) dot_columns<1>(band, depth, x.from(row, 0), w.from(c, 0), out.from(row, c));
    }
  };
  if (rows > columns) {
    split(rows, kBand, columns * depth, [&](int64_t begin, int64_t end) HWY_ATTR { block(begin, end, 0, columns); });
  } else {
    // Reading a weight from memory costs about as much as eight rows of arithmetic.
    split(columns, kDotColumns, (rows + 8) * depth,
          [&](int64_t begin, int64_t end) HWY_ATTR { block(0, rows, begin, end); });
  }
}

template <class T>
void gemm_of(int64_t m, int64_t n, int64_t k, const Matrix& a, const Matrix& b, const Output& c) {
  const View<float> x{static_cast<const float*>(a.data), a.row_stride, a.column_stride};
  const Target out{c.data, c.row_stride, 1, c.accumulate};
  const auto* weights = static_cast<const T*>(b.data);
  if (b.column_stride == 1) return multiply(m, n, k, x, View<T>{weights, b.row_stride, 1}, out);

  // `b` is a transposed weight. Computing the transposed product transposes the activations, never the weights.
  const View<T> w{weights, b.column_stride, 1};
  int64_t dotted = 0;
  if (a.column_stride == 1) {
    const int64_t ragged = m % kPanel;
    if (n <= 32) {
      dotted = m;
    } else if (ragged <= kPanel * 5 / 8) {
      dotted = ragged;
    }
  }
  if (m > dotted) {
    multiply(n, m - dotted, k, w, View<float>{x.data, x.column_stride, x.row_stride},
             Target{c.data, 1, c.row_stride, c.accumulate});
  }
  if (dotted > 0) dot_products(dotted, n, k, x.from(m - dotted, 0), w, out.from(m - dotted, 0));
}

}  // namespace

void gemm(int64_t m, int64_t n, int64_t k, const Matrix& a, const Matrix& b, const Output& c) {
  switch (b.element) {
    case Element::kF32:
      return gemm_of<float>(m, n, k, a, b, c);
    case Element::kBF16:
      return gemm_of<hwy::bfloat16_t>(m, n, k, a, b, c);
    case Element::kF16:
      return gemm_of<hwy::float16_t>(m, n, k, a, b, c);
  }
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(gemm);

void gemm(std::int64_t m, std::int64_t n, std::int64_t k, const Matrix& a, const Matrix& b, const Output& c) {
  if (m > 0 && n > 0) HWY_DYNAMIC_DISPATCH(gemm)(m, n, k, a, b, c);
}

}  // namespace noria::model::cpu
#endif
