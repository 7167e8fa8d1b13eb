#include "noria/model/cpu/blocks.h"

#include <tuple>
#include <utility>

#include "noria/model/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/blocks.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct View {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;

  View from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  View transposed() const { return {data, column_stride, row_stride}; }
};

struct Target {
  float* data;
  int64_t row_stride;
  int64_t column_stride;
  bool accumulate;

  Target from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, accumulate};
  }
  Target transposed() const { return {data, column_stride, row_stride, accumulate}; }
};

template <class T>
HWY_INLINE void prefetch(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

// Panel p holds kPanel columns from p * kPanel on, row-major, at panels + p * depth * kPanel. The last is zero-filled.
template <class T>
void pack_panels(int64_t depth, int64_t columns, View<T> from, float* panels) {
  const int64_t whole = columns / kPanel * kPanel;
  if (whole < columns) std::fill_n(panels + whole * depth, kPanel * depth, 0.0F);
  if (from.column_stride != 1) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      float* to = panels + j / kPanel * kPanel * depth + j % kPanel;
      const int64_t width = std::min(kLanes, columns - j);
      const int64_t done = width < kLanes ? 0 : transpose_lanes(depth, from.from(0, j).data, from.column_stride, to);
      transpose(width, depth - done, from.from(done, j).data, from.column_stride, to + done * kPanel, kPanel, false);
    }
    return;
  }
  const Wide d;
  for (int64_t k = 0; k < depth; ++k) {
    const T* row = from.from(k, 0).data;
    prefetch(from.from(k + 8, 0).data, columns);
    float* to = panels + k * kPanel;
    for (int64_t j = 0; j < whole; j += kPanel, to += depth * kPanel) {
      hn::Store(load_widened(d, row + j), d, to);
      hn::Store(load_widened(d, row + j + kLanes), d, to + kLanes);
    }
    if (whole < columns) widen(columns - whole, row + whole, to);
  }
}

// Two rows of bf16 values, half a row stride apart, as one row of pairs.
struct TwoRows {
  std::uint16_t first;
};

void pack_panels(int64_t depth, int64_t columns, View<TwoRows> from, float* panels) {
  const int64_t whole = columns / kPanel * kPanel;
  if (whole < columns) std::fill_n(panels + whole * depth, kPanel * depth, 0.0F);
  for (int64_t k = 0; k < depth; ++k) {
    const std::uint16_t* even = &from.from(k, 0).data->first;
    const std::uint16_t* odd = even + from.row_stride / 2;
    prefetch(even + 12 * from.row_stride, columns);
    prefetch(odd + 12 * from.row_stride, columns);
    for_lanes(columns, [&](auto d, int64_t j) HWY_ATTR {
      const hn::RebindToUnsigned<decltype(d)> bits;
      const auto pairs = hn::Or(load_widened(bits, even + j), hn::ShiftLeft<16>(load_widened(bits, odd + j)));
      hn::StoreU(hn::BitCast(d, pairs), d, panels + (j / kPanel * depth + k) * kPanel + j % kPanel);
    });
  }
}

// Fp32 with an even number of rows: where they lie if that will do, or else in `copy`.
template <class T>
HWY_INLINE View<float> as_tile(int64_t rows, int64_t depth, View<T> from, float* copy) {
  if constexpr (std::is_same_v<T, float>) {
    // Rows that are a multiple of 4 KiB apart would evict each other, and so would many columns that are far apart.
    const bool apart = from.column_stride == 1 ? from.row_stride % 1024 == 0 : from.column_stride * depth > 64 * 1024;
    if (rows % 2 == 0 && !apart) return from;
  }
  if (from.column_stride == 1) {
    for (int64_t r = 0; r < rows; ++r) widen(depth, from.from(r, 0).data, copy + r * kTileStride);
  } else {
    transpose(depth, rows, from.data, from.column_stride, copy, kTileStride, false);
  }
  if (rows % 2 != 0) std::fill_n(copy + rows * kTileStride, depth, 0.0F);
  return {copy, kTileStride, 1};
}

template <class Lanes, bool ColumnMajor>
HWY_INLINE auto kernel_for(int64_t rows) {
  return rows > 4   ? multiply_tile<Lanes, 6, ColumnMajor>
         : rows > 2 ? multiply_tile<Lanes, 4, ColumnMajor>
                    : multiply_tile<Lanes, 2, ColumnMajor>;
}

// out[rows, columns] (+)= left[rows, depth] panels[depth, columns]
template <class Lanes, class T>
void stream_tiles(int64_t rows, int64_t columns, int64_t depth, View<T> left, const float* panels, Target out) {
  HWY_ALIGN float copy[kTileRows * kTileStride];
  HWY_ALIGN float sums[kTileRows * kPanel];
  for (int64_t i = 0; i < rows; i += kTileRows) {
    const int64_t height = std::min(kTileRows, rows - i);
    Ahead ahead;
    if (left.column_stride == 1 && depth > 128) {
      ahead = {reinterpret_cast<const char*>(left.from(i + height, 0).data), left.row_stride * int64_t{sizeof(T)},
               sizeof(T)};
    }
    const auto [data, row_stride, column_stride] = as_tile(height, depth, left.from(i, 0), copy);
    const Tile tile{data, column_stride == 1 ? row_stride : column_stride};
    const auto multiply_rows = column_stride == 1 ? kernel_for<Lanes, false>(height) : kernel_for<Lanes, true>(height);
    for (int64_t j = 0; j < columns; j += kPanel, ahead.data = nullptr) {
      const int64_t width = std::min(kPanel, columns - j);
      const Target at = out.from(i, j);
      if (at.column_stride == 1 && height % 2 == 0 && width == kPanel) {
        multiply_rows(depth, tile, panels + j * depth, ahead, at.data, at.row_stride, at.accumulate);
        continue;
      }
      multiply_rows(depth, tile, panels + j * depth, ahead, sums, kPanel, false);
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

// A tile's columns lie far apart, because a core reads memory a third faster in several streams than in one.
template <class Lanes, int Rows, class T>
void dot_bands(int64_t rows, int64_t columns, int64_t depth, View<float> a, View<T> b, Target out) {
  constexpr int kColumns = std::min(4, 12 / Rows);
  const int64_t apart = columns / kColumns;
  for (int64_t c = 0; c < columns; c = c + 1 == apart ? kColumns * apart : c + 1) {
    const auto tile = c < apart ? dot_tile<Lanes, Rows, kColumns, T> : dot_tile<Lanes, Rows, 1, T>;
    for (int64_t r = 0; r < rows; r += Rows) {
      tile(depth, a.from(r, 0).data, a.row_stride, b.from(0, c).data, b.column_stride, apart, out.from(r, c).data,
           out.row_stride, out.accumulate);
    }
  }
}

template <class Lanes, class T>
void dots(int64_t rows, int64_t columns, int64_t depth, View<float> a, View<T> b, Target out) {
  constexpr decltype(&dot_bands<Lanes, 1, T>) kByRows[] = {dot_bands<Lanes, 1, T>, dot_bands<Lanes, 2, T>,
                                                           dot_bands<Lanes, 3, T>, dot_bands<Lanes, 4, T>,
                                                           dot_bands<Lanes, 5, T>, dot_bands<Lanes, 6, T>};
  // One or two tiles of like height at a time, so that the second finds the weights in the nearest cache.
  for (int64_t row = 0, band = 0; row < rows; row += band) {
    const int64_t left = std::min<int64_t>(rows - row, 12), height = left <= 6 ? left : (left + 1) / 2;
    band = left / height * height;
    kByRows[height - 1](band, columns, depth, a.from(row, 0), b, out.from(row, 0));
  }
}

template <class Lanes, class T>
void pack_right(int64_t rows, int64_t columns, int64_t depth, Slab slab, View<float> a, View<T> b, Target out) {
  thread_local Scratch scratch;
  float* panels = scratch.floats(slab.depth * slab.columns);
  for (int64_t j = 0; j < columns; j += slab.columns) {
    const int64_t wide = std::min(slab.columns, columns - j);
    Target part = out.from(0, j);
    for (int64_t k = 0; k < depth; k += slab.depth, part.accumulate = true) {
      const int64_t deep = std::min(slab.depth, depth - k);
      pack_panels(deep, wide, b.from(k, j), panels);
      stream_tiles<Lanes>(rows, wide, deep, a.from(0, k), panels, part);
    }
  }
}

// The transpose of `a` as panels, one slab after another. This thread's last answer is reused within a job.
const float* packed_transpose(int64_t rows, int64_t depth, int64_t slab, View<float> a, std::uint64_t job) {
  thread_local Scratch scratch;
  thread_local std::tuple<std::uint64_t, const float*, int64_t, int64_t, int64_t> held;
  const int64_t width = divide_up(rows, kPanel) * kPanel;
  float* panels = scratch.floats(width * depth);
  if (const std::tuple wanted{job, a.data, a.row_stride, rows, depth}; std::exchange(held, wanted) != wanted) {
    for (int64_t k = 0; k < depth; k += slab) {
      pack_panels(std::min(slab, depth - k), rows, a.transposed().from(k, 0), panels + k * width);
    }
  }
  return panels;
}

template <class Lanes, class T>
void pack_left(int64_t rows, int64_t columns, int64_t depth, View<float> a, View<T> b, Target out, std::uint64_t job) {
  // Rows that would leave most of a panel empty go by dot products, while their weights are still in the cache.
  const int64_t loose = rows % kPanel <= kPanel * 3 / 4 ? rows % kPanel : 0;
  const int64_t packed = rows - loose;
  if (packed == 0) return dots<Lanes>(rows, columns, depth, a, b, out);
  // Whole rows of weights stream best, as long as the panels stay in L2.
  constexpr int64_t kPackedFloats = 80 * 1024;
  const int64_t slab = even_part(depth, std::min(kMaxDepth, kPackedFloats / packed), 1);
  const int64_t width = divide_up(packed, kPanel) * kPanel;
  const float* panels = packed_transpose(packed, depth, slab, a, job);
  constexpr int64_t kStride = 48;
  for (int64_t j = 0; j < columns; j += kStride) {
    const int64_t wide = std::min(kStride, columns - j);
    Target part = out.from(0, j).transposed();
    for (int64_t k = 0; k < depth; k += slab, part.accumulate = true) {
      stream_tiles<Lanes>(wide, packed, std::min(slab, depth - k), b.from(k, j).transposed(), panels + k * width, part);
    }
    dots<Lanes>(loose, wide, depth, a.from(packed, 0), b.from(0, j), out.from(packed, j));
  }
}

template <class T>
View<T> view_of(const Matrix& matrix) {
  return {static_cast<const T*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

// The views count the depth in lanes.
template <class Lanes, class T>
void multiply_as(const Term& term, View<float> a, View<T> b, Form form, const Block& block, const Output& output,
                 std::uint64_t job) {
  a = a.from(block.row, 0);
  b = b.from(0, block.column);
  const auto out = Target{output.data, output.row_stride, 1, output.accumulate}.from(block.row, block.column);
  const int64_t rows = block.row_end - block.row;
  const int64_t columns = block.column_end - block.column;
  const int64_t depth = lane_depth(term);
  if (form == Form::kPackRight) return pack_right<Lanes>(rows, columns, depth, slab_of(term), a, b, out);
  // The other forms are for a transposed `b`.
  if constexpr (!std::is_same_v<T, TwoRows>) {
    if (form == Form::kPackLeft) return pack_left<Lanes>(rows, columns, depth, a, b, out, job);
    dots<Lanes>(rows, columns, depth, a, b, out);
  }
}

}  // namespace

void multiply(const Term& term, Form form, const Block& block, const Output& out, std::uint64_t job) {
  const auto run = [&](auto lanes, View<float> a, auto b) {
    multiply_as<decltype(lanes)>(term, a, b, form, block, out, job);
  };
  View<float> a = view_of<float>(term.a);
  if (term.a.element == Element::kBF16) {
    if constexpr (!std::is_same_v<Pairs, Singles>) {
      a.row_stride /= 2;
      if (term.b.column_stride == 1) {
        return run(Pairs(), a, view_of<TwoRows>({term.b.data, 2 * term.b.row_stride, 1}));
      }
      return run(Pairs(), a, view_of<float>({term.b.data, 1, term.b.column_stride / 2}));
    }
  }
  switch (term.b.element) {
    case Element::kF32:
      return run(Singles(), a, view_of<float>(term.b));
    case Element::kBF16:
      return run(Singles(), a, view_of<hwy::bfloat16_t>(term.b));
    case Element::kF16:
      return run(Singles(), a, view_of<hwy::float16_t>(term.b));
  }
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
bool has_bf16_products() { return Pairs::supported(); }
void round_to_bf16(int64_t n, const float* from, std::uint16_t* to) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR { Pairs::store_rounded(hn::LoadU(d, from + i), d, to + i); });
}
#else
bool has_bf16_products() { return false; }
void round_to_bf16(int64_t, const float*, std::uint16_t*) {}
#endif

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(multiply);
HWY_EXPORT(has_bf16_products);
HWY_EXPORT(round_to_bf16);

void multiply(const Term& term, Form form, const Block& block, const Output& out, std::uint64_t job) {
  HWY_DYNAMIC_DISPATCH(multiply)(term, form, block, out, job);
}
bool has_bf16_products() { return HWY_DYNAMIC_DISPATCH(has_bf16_products)(); }
void round_to_bf16(std::int64_t n, const float* from, std::uint16_t* to) {
  HWY_DYNAMIC_DISPATCH(round_to_bf16)(n, from, to);
}

}  // namespace noria::model::cpu
#endif
