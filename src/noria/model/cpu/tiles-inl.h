// The register-sized pieces of blocks.cpp. Highway includes this file once for each instruction set.
#if defined(NORIA_MODEL_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NORIA_MODEL_CPU_TILES_INL_H
#undef NORIA_MODEL_CPU_TILES_INL_H
#else
#define NORIA_MODEL_CPU_TILES_INL_H
#endif

#include <algorithm>

#include "noria/model/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {

using std::int64_t;

// Six rows by two vectors: twelve sums, two operands and one broadcast fit AVX2's sixteen registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kPanel = 2 * kLanes;
constexpr int64_t kMaxDepth = 1536;
constexpr int64_t kTileStride = kMaxDepth + 16;

// What a 32-bit lane holds: one fp32 value.
struct Singles {
  template <class V>
  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    return hn::MulAdd(a, b, sum);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
// Two bf16 values that are neighbours in depth. Everything but the multiplication moves them as if they were a float.
// This is assembly because Highway 1.0 has no target with AVX512-BF16.
struct Pairs {
  template <class V>
  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
  template <class D>
  static HWY_INLINE void store_rounded(hn::Vec<D> values, D /*d*/, std::uint16_t* to) {
    const hn::Rebind<std::uint16_t, D> narrow;
    hn::Vec<decltype(narrow)> rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded.raw) : "v"(values.raw));
    hn::StoreU(rounded, narrow, to);
  }
  static bool supported() { return __builtin_cpu_supports("avx512bf16"); }
};
#else
using Pairs = Singles;
#endif

// The broadcast operand. Its stride is between rows, or between columns if it is column-major.
struct Tile {
  const float* data;
  int64_t stride;
};

// Rows that the next tile will need, if any. They are requested during this tile's arithmetic, which hides the memory
// latency that otherwise dominates decoding.
struct Ahead {
  const char* data = nullptr;
  int64_t row_bytes = 0;
  int64_t element_bytes = 0;
};

// out[Rows, kPanel] (+)= tile[Rows, depth] panel[depth, kPanel]
template <class Lanes, int Rows, bool ColumnMajor>
HWY_NOINLINE void multiply_tile(int64_t depth, Tile tile, const float* panel, const Ahead& ahead, float* out,
                                int64_t out_stride, bool accumulate) {
  const Wide d;
  hn::Vec<Wide> sums[Rows][2];
#pragma GCC unroll 6
  for (int64_t i = 0; i < Rows; ++i) {
    sums[i][0] = sums[i][1] = hn::Zero(d);
    __builtin_prefetch(out + i * out_stride, 1, 2);
  }
  const auto steps = [&](int64_t count) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int64_t k = 0; k < count; ++k, panel += kPanel, tile.data += ColumnMajor ? tile.stride : 1) {
      const auto low = hn::Load(d, panel);
      const auto high = hn::Load(d, panel + kLanes);
#pragma GCC unroll 6
      for (int64_t i = 0; i < Rows; ++i) {
        const auto factor = hn::Set(d, tile.data[ColumnMajor ? i : i * tile.stride]);
        sums[i][0] = Lanes::multiply_add(factor, low, sums[i][0]);
        sums[i][1] = Lanes::multiply_add(factor, high, sums[i][1]);
      }
    }
  };
  if (!ColumnMajor && ahead.data != nullptr) {
    for (const char* next = ahead.data; depth >= 16; depth -= 16, next += 16 * ahead.element_bytes) {
#pragma GCC unroll 6
      for (int64_t i = 0; i < Rows; ++i) __builtin_prefetch(next + i * ahead.row_bytes, 0, 2);
      steps(16);
    }
  }
  steps(depth);
#pragma GCC unroll 6
  for (int64_t i = 0; i < Rows; ++i, out += out_stride) {
    hn::StoreU(accumulate ? hn::Add(sums[i][0], hn::LoadU(d, out)) : sums[i][0], d, out);
    hn::StoreU(accumulate ? hn::Add(sums[i][1], hn::LoadU(d, out + kLanes)) : sums[i][1], d, out + kLanes);
  }
}

// out[r, c * apart] (+)= x[r, :] . w[c * apart, :]. Needs no packing, so it suits products with few rows or columns.
template <class Lanes, int Rows, int Columns, class T>
HWY_NOINLINE void dot_tile(int64_t depth, const float* x, int64_t x_stride, const T* w, int64_t w_stride, int64_t apart,
                           float* out, int64_t out_stride, bool accumulate) {
  const Wide d;
  constexpr int kFours = (Rows * Columns + 3) / 4;
  hn::Vec<Wide> sums[kFours][4];
#pragma GCC unroll 12
  for (int i = 0; i < 4 * kFours; ++i) sums[i / 4][i % 4] = hn::Zero(d);
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    // The registers hold the fewer of the two operands, and the other passes through.
    constexpr int kHeld = std::min(Rows, Columns), kPassing = std::max(Rows, Columns);
    const auto load = [&](bool input, int i) HWY_ATTR __attribute__((always_inline)) {
      return input ? hn::LoadU(d, x + i * x_stride + k) : load_widened(d, w + i * apart * w_stride + k);
    };
    hn::Vec<Wide> held[kHeld];
#pragma GCC unroll 3
    for (int i = 0; i < kHeld; ++i) held[i] = load(Rows <= Columns, i);
    // The weights of the next tile, a line of each stream in turn.
    __builtin_prefetch(w + (k / kLanes % Columns * apart + 1) * w_stride + k, 0, 2);
#pragma GCC unroll 6
    for (int j = 0; j < kPassing; ++j) {
      const auto passing = load(Rows > Columns, j);
#pragma GCC unroll 3
      for (int i = 0; i < kHeld; ++i) {
        const int at = Rows <= Columns ? i * Columns + j : j * Columns + i;
        sums[at / 4][at % 4] = Lanes::multiply_add(held[i], passing, sums[at / 4][at % 4]);
      }
    }
  }
  float totals[4 * kFours];
#pragma GCC unroll 3
  for (int i = 0; i < kFours; ++i) store_sums(sums[i], totals + 4 * i, false);
  for (; k < depth; ++k) {
    for (int i = 0; i < Rows * Columns; ++i) {
      const Single one;
      const auto weight = load_widened(one, w + i % Columns * apart * w_stride + k);
      const auto input = hn::LoadU(one, x + i / Columns * x_stride + k);
      hn::StoreU(Lanes::multiply_add(input, weight, hn::LoadU(one, totals + i)), one, totals + i);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows * Columns; ++i) {
    float& sum = out[i / Columns * out_stride + i % Columns * apart];
    sum = accumulate ? sum + totals[i] : totals[i];
  }
}

#if HWY_TARGET != HWY_SCALAR
// Block b has four values of row 4 b.
template <class D, class T>
HWY_INLINE auto load_blocks(D d, const T* from, int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return load_widened(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, from + hn::MaxLanes(half) * stride, stride),
                       load_blocks(half, from, stride));
  }
}
#endif

// panel[c, r] = from[r, c] for kLanes rows and as many columns as are quick, which it returns. It asks for the next
// rows.
template <class T>
HWY_INLINE int64_t transpose_lanes([[maybe_unused]] int64_t columns, [[maybe_unused]] const T* from,
                                   [[maybe_unused]] int64_t stride, [[maybe_unused]] float* panel) {
  int64_t c = 0;
#if HWY_TARGET != HWY_SCALAR
  const Wide d;
  for (; c + 4 <= columns; c += 4, panel += 4 * kPanel) {
#pragma GCC unroll 4
    for (int64_t r = 0; r < kLanes; r += 4) __builtin_prefetch(from + (kLanes + r + c / 4 % 4) * stride + c, 0, 2);
    const auto row0 = load_blocks(d, from + c, stride), row1 = load_blocks(d, from + stride + c, stride);
    const auto row2 = load_blocks(d, from + 2 * stride + c, stride),
               row3 = load_blocks(d, from + 3 * stride + c, stride);
    const auto low02 = hn::InterleaveLower(d, row0, row2), low13 = hn::InterleaveLower(d, row1, row3);
    const auto high02 = hn::InterleaveUpper(d, row0, row2), high13 = hn::InterleaveUpper(d, row1, row3);
    hn::Store(hn::InterleaveLower(d, low02, low13), d, panel);
    hn::Store(hn::InterleaveUpper(d, low02, low13), d, panel + kPanel);
    hn::Store(hn::InterleaveLower(d, high02, high13), d, panel + 2 * kPanel);
    hn::Store(hn::InterleaveUpper(d, high02, high13), d, panel + 3 * kPanel);
  }
#endif
  return c;
}

// to[c, r] (+)= from[r, c]
template <class T>
HWY_INLINE void transpose(int64_t rows, int64_t columns, const T* from, int64_t from_stride, float* to,
                          int64_t to_stride, bool accumulate) {
  int64_t r = 0;
  int64_t whole_columns = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::FixedTag<float, 4> d;
  const hn::FixedTag<float, 2> half;
  whole_columns = columns / 4 * 4;
  const auto put = [&](auto tag, auto value, float* at) HWY_ATTR
      __attribute__((always_inline)) { hn::StoreU(accumulate ? hn::Add(value, hn::LoadU(tag, at)) : value, tag, at); };
  for (; r + 2 <= rows; r += rows - r >= 4 ? 4 : 2) {
    for (int64_t c = 0; c < whole_columns; c += 4) {
      const T* in = from + r * from_stride + c;
      float* out = to + c * to_stride + r;
      const auto row0 = load_widened(d, in);
      const auto row1 = load_widened(d, in + from_stride);
      const auto low01 = hn::InterleaveLower(d, row0, row1);
      const auto high01 = hn::InterleaveUpper(d, row0, row1);
      if (rows - r < 4) {
        put(half, hn::LowerHalf(half, low01), out);
        put(half, hn::UpperHalf(half, low01), out + to_stride);
        put(half, hn::LowerHalf(half, high01), out + 2 * to_stride);
        put(half, hn::UpperHalf(half, high01), out + 3 * to_stride);
        continue;
      }
      const auto row2 = load_widened(d, in + 2 * from_stride);
      const auto row3 = load_widened(d, in + 3 * from_stride);
      const auto low23 = hn::InterleaveLower(d, row2, row3);
      const auto high23 = hn::InterleaveUpper(d, row2, row3);
      put(d, hn::ConcatLowerLower(d, low23, low01), out);
      put(d, hn::ConcatUpperUpper(d, low23, low01), out + to_stride);
      put(d, hn::ConcatLowerLower(d, high23, high01), out + 2 * to_stride);
      put(d, hn::ConcatUpperUpper(d, high23, high01), out + 3 * to_stride);
    }
  }
#endif
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t c = i < r ? whole_columns : 0; c < columns; ++c) {
      const float value = hn::GetLane(load_widened(Single(), from + i * from_stride + c));
      to[c * to_stride + i] = accumulate ? to[c * to_stride + i] + value : value;
    }
  }
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
