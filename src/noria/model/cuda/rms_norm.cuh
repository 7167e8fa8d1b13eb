#pragma once

#include "noria/model/cuda/simt.cuh"

// A block holds a row in its registers.
namespace noria::model::cuda {

template <>
struct Kernel<RmsNorm> {
  static constexpr int kMostThreads = kMostNormWidth / 8;
  using Shared = float[kWarp];

  static Grid grid(const RmsNorm& a) { return {a.rows, whole_warps(a.width / 8, kMostThreads)}; }

  static NORIA_DEVICE void run(const RmsNorm& a, Shared& scratch) {
    const int row = block_index(), column = thread_index() * 8;
    const bool inside = column < a.width;
    const Packed weight = load_packed(a.weight, column, inside);
    const Packed own = load_packed(a.x[row] + column, inside), residual = load_packed(a.residual[row], column, inside);
    // The norm is of the rounded sum, which is what the backward pass reads.
    const Packed sum = narrow(widen(own) + widen(residual));
    if (inside && a.residual.data != nullptr) store(sum, a.x[row] + column);
    const Floats x = widen(sum);
    if (a.weight == nullptr) return;
    const float scale = inverse_root(block_sum(dot(x, x), scratch) / static_cast<float>(a.width) + a.epsilon);
    if (inside) store(x * scale * widen(weight), a.out[row] + column);
  }
};

template <>
struct Kernel<RmsNormBackward> {
  static constexpr int kMostThreads = kMostNormWidth / 8;
  using Shared = float[kWarp];

  // The weight's gradient is summed over several rows before it costs atomics.
  static NORIA_ANYWHERE int block_rows(const RmsNormBackward& a) { return a.d_weight != nullptr ? 8 : 1; }
  static Grid grid(const RmsNormBackward& a) {
    return {divide_up(a.rows, block_rows(a)), whole_warps(a.width / 8, kMostThreads)};
  }

  static NORIA_DEVICE void run(const RmsNormBackward& a, Shared& scratch) {
    const int column = thread_index() * 8;
    const bool inside = column < a.width;
    const auto width = static_cast<float>(a.width);
    const Packed weight = load_packed(a.weight + column, inside);
    const int64_t first = int64_t{block_index()} * block_rows(a);
    Floats d_weight{};
    for (int64_t row = first; row < least(a.rows, first + block_rows(a)); ++row) {
      const Floats x = load(a.x[row] + column, inside), d_out = load(a.d_out[row] + column, inside);
      const Packed before = load_packed(a.d_x[row] + column, inside && a.accumulate);
      const float scale = inverse_root(block_sum(dot(x, x), scratch) / width + a.epsilon);
      const float along = block_sum(dot(d_out * widen(weight), x), scratch) * scale * scale / width;
      if (inside) store(widen(before) + (d_out * widen(weight) - x * along) * scale, a.d_x[row] + column);
      d_weight = d_weight + d_out * x * scale;
    }
    if (a.d_weight == nullptr || !inside) return;
    NORIA_UNROLL
    for (int i = 0; i < 8; i += 2) atomic_add_pair(a.d_weight + column + i, d_weight.at[i], d_weight.at[i + 1]);
  }
};

}  // namespace noria::model::cuda
