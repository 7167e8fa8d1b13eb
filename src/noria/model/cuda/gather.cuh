#pragma once

#include "noria/model/cuda/simt.cuh"

// Between a prefix tree and the separate sequences that FlashAttention takes.
namespace noria::model::cuda {

template <>
struct Kernel<GatherKeys> {
  static constexpr int kMostThreads = 256, kBlockRows = 8;
  using Shared = NoShared;

  static Grid grid(const GatherKeys& a) { return {divide_up(a.rows, kBlockRows), kMostThreads}; }

  static NORIA_DEVICE void run(const GatherKeys& a, Shared& /*shared*/) {
    const int64_t row = int64_t{block_index()} * kBlockRows + warp_index();
    if (row >= a.rows) return;
    const int64_t slot = a.slots[row];
    for (int column = lane_index() * 8; column < a.heads * a.head_dim; column += kWarp * 8) {
      const int head = column / a.head_dim, within = column % a.head_dim;
      const Packed k = load_packed(a.k.at(slot, head) + within), v = load_packed(a.v.at(slot, head) + within);
      store(k, a.to_k[row] + column);
      store(v, a.to_v[row] + column);
    }
  }
};

template <>
struct Kernel<SumKeys> {
  static constexpr int kMostThreads = 256;
  using Shared = NoShared;

  static Grid grid(const SumKeys& a) { return {a.tokens, whole_warps((a.q_width + 2 * a.kv_width) / 8, kMostThreads)}; }

  static NORIA_DEVICE void run(const SumKeys& a, Shared& /*shared*/) {
    const int64_t token = block_index();
    for (int item = thread_index() * 8; item < a.q_width + 2 * a.kv_width; item += block_threads() * 8) {
      if (item < a.q_width) {
        store(load_packed(a.from[0][token] + item), a.to[0][token] + item);
        continue;
      }
      const int part = 1 + (item - a.q_width) / a.kv_width, column = (item - a.q_width) % a.kv_width;
      Floats sum{};
      for (int64_t i = a.starts[token]; i < a.starts[token + 1]; ++i) {
        sum = sum + load(a.from[part][a.copies[i]] + column);
      }
      store(sum, a.to[part][token] + column);
    }
  }
};

}  // namespace noria::model::cuda
