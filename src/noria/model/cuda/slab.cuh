#pragma once

#include "noria/model/cuda/simt.cuh"

// Products of a wide matrix with a narrow one, straight from memory to the tensor cores. A product does not care in
// which order it sums, nor in which order its columns come out, so each lane can load 16 bytes as they lie.
namespace noria::model::cuda {

inline constexpr int kSlabColumns = 32;

// Lane 4r + c works on the rows r and r + 8, and there on the narrow columns from 2c or the wide ones from 8c.
NORIA_DEVICE int lane_row() { return lane_index() / 4; }
NORIA_DEVICE int lane_pair() { return lane_index() % 4 * 2; }
NORIA_DEVICE int lane_column() { return lane_index() % 4 * 8; }

// [16, 32] of the wide matrix.
struct Slab {
  Packed upper, lower;
};

// [16, 8] of the narrow one.
struct Narrow {
  std::uint32_t upper, lower;
};

NORIA_DEVICE Narrow round_narrow(const float (&sums)[4]) {
  return {round_pair(sums[0], sums[1]), round_pair(sums[2], sums[3])};
}

// Rows of the wide matrix, of which `rows` exist. What lies outside reads as zero.
struct Band {
  Rows<Bf16> first;
  int rows, width;

  // Its upper 8 rows.
  NORIA_DEVICE Packed half(int column, int row = 0) const {
    row += lane_row();
    column += lane_column();
    return load_packed(first[row] + column, row < rows && column < width);
  }

  NORIA_DEVICE Slab slab(int column) const { return {half(column), half(column, 8)}; }

  NORIA_DEVICE void store(const Slab& slab, int column) const {
    column += lane_column();
    if (column >= width) return;
    if (lane_row() < rows) cuda::store(slab.upper, first[lane_row()] + column);
    if (lane_row() + 8 < rows) cuda::store(slab.lower, first[lane_row() + 8] + column);
  }
};

// sums[16, 8] += wide[16, 32] factor[8, 32]^T
NORIA_DEVICE void shrink(float (&sums)[4], const Slab& wide, const Packed& factor) {
  NORIA_UNROLL
  for (int i = 0; i < 4; i += 2) {
    multiply_add(sums, {wide.upper.pairs[i], wide.lower.pairs[i], wide.upper.pairs[i + 1], wide.lower.pairs[i + 1]},
                 factor.pairs[i], factor.pairs[i + 1]);
  }
}

// [16, 32], summed from narrow[16, 8] factor[8, 32].
struct Expanded {
  float sums[4][4] = {};

  NORIA_DEVICE void add(const Narrow& narrow, const Packed& factor) {
    NORIA_UNROLL
    for (int i = 0; i < 4; ++i)
      multiply_add(sums[i], {narrow.upper, narrow.lower, 0, 0}, transpose(factor.pairs[i]), 0);
  }

  NORIA_DEVICE Slab rounded() const {
    Slab slab;
    NORIA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Narrow pair = round_narrow(sums[i]);
      slab.upper.pairs[i] = pair.upper;
      slab.lower.pairs[i] = pair.lower;
    }
    return slab;
  }
};

NORIA_DEVICE Narrow transpose(const Narrow& narrow) { return {transpose(narrow.upper), transpose(narrow.lower)}; }

// [8, 32], summed from narrow[16, 8]^T wide[16, 32]. A lane's sums[.][i] lie in the row lane_pair() + i % 2.
struct Outer {
  float sums[2][4] = {};

  NORIA_DEVICE void add(const Narrow& transposed, const Slab& wide) {
    NORIA_UNROLL
    for (int i = 0; i < 4; i += 2) {
      multiply_add(sums[i / 2],
                   {transpose(wide.upper.pairs[i]), transpose(wide.upper.pairs[i + 1]), transpose(wide.lower.pairs[i]),
                    transpose(wide.lower.pairs[i + 1])},
                   transposed.upper, transposed.lower);
    }
  }

  template <int kWidth>
  NORIA_DEVICE void write(float (&to)[8][kWidth], int first_column) const {
    const int column = first_column + lane_row() / 2 * 8 + lane_row() % 2;
    NORIA_UNROLL
    for (int i = 0; i < 8; ++i) to[lane_pair() + i % 2][column + i / 2 * 2] = sums[i / 4][i % 4];
  }
};

}  // namespace noria::model::cuda
