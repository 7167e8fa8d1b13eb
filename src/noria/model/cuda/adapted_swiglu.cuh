#pragma once

#include "noria/model/cuda/lora.cuh"
#include "noria/model/cuda/swiglu.cuh"

// SwiGLU with the adapter's products around it, so that an MLP's wide activations cross memory once each way.
namespace noria::model::cuda {
namespace adapted {

// A warp takes one slab, and a block as many side by side as a strip has.
inline constexpr int kWarps = lora::kSlabs;

// A lane's eight values in its upper or its lower row, with the adapter's term added.
NORIA_DEVICE Floats half_of(const Slab& slab, const Expanded& term, int half) {
  return widen(half == 0 ? slab.upper : slab.lower) + each([&](int i) { return term.sums[i / 2][2 * half + i % 2]; });
}
NORIA_DEVICE void set_half(Slab& slab, int half, const Floats& values) {
  (half == 0 ? slab.upper : slab.lower) = narrow(values);
}

}  // namespace adapted

template <>
struct Kernel<AdaptedSwiglu> {
  static constexpr int kMostThreads = adapted::kWarps * kWarp, kLeastBlocks = 5;
  using Shared = NoShared;

  static Grid grid(const AdaptedSwiglu& a) {
    return {int64_t{a.tile_count} * lora::strips(a.parts[0].width), kMostThreads};
  }

  static NORIA_DEVICE void run(const AdaptedSwiglu& a, Shared& /*shared*/) {
    using namespace lora;
    using namespace adapted;
    const int width = a.parts[0].width;
    int index = block_index();
    const int column = peel(index, strips(width)) * kColumns + warp_index() * kSlabColumns;
    const LoraTile tile = a.tiles[index];
    const Slab gate = band(a.parts[0].out, width, tile).slab(column),
               up = band(a.parts[1].out, width, tile).slab(column);
    Expanded terms[2];
    for (int chunk = 0; chunk * kRankChunk < tile.rank; ++chunk) {
      const Packed factors[2] = {b_of(a, tile, 0, chunk).half(column), b_of(a, tile, 1, chunk).half(column)};
      const Narrow lows[2] = {load_low(a, a.low, 1, tile, 0, chunk), load_low(a, a.low, 1, tile, 1, chunk)};
      issue_loads();
      NORIA_UNROLL
      for (int part = 0; part < 2; ++part) terms[part].add(lows[part], factors[part]);
    }
    Slab product;
    NORIA_UNROLL
    for (int half = 0; half < 2; ++half) {
      set_half(product, half, swiglu(half_of(gate, terms[0], half), half_of(up, terms[1], half)));
    }
    band(a.product, width, tile).store(product, column);
  }
};

// A warp keeps its slab's factors and their gradients in registers, and goes down the block's rows.
template <int kChunks>
struct Kernel<AdaptedSwigluBackward<kChunks>> {
  static constexpr int kMostThreads = adapted::kWarps * kWarp, kLeastBlocks = kChunks == 1 ? 3 : 2, kBlockRows = 128;
  using Args = SwigluAndFactors;

  struct Shared {
    // Of gate and up. Tiles take turns with the two, so that one barrier a tile is enough.
    FloatPair d_low[2][adapted::kWarps][2][kChunks][kTileRows * kRankChunk / 2];
    float gradient[kRankChunk][lora::kColumns + 4];
  };

  // B of gate, B of up and A of down, and what each one's gradient is summed from.
  struct Three {
    Packed factors[3];
    Outer gradients[3];
  };

  static Grid grid(const Args& a) {
    return {divide_up(a.down.rows, kBlockRows) * lora::strips(a.down.width), kMostThreads};
  }

  static NORIA_DEVICE void run(const Args& a, Shared& shared) {
    using namespace lora;
    int index = block_index();
    const int strip = peel(index, strips(a.down.width)), column = strip * kColumns + warp_index() * kSlabColumns;
    Three own[kChunks];
    NORIA_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      own[chunk].factors[0] = b_of(a.gate_up, a.down.adapter, 0, chunk).half(column);
      own[chunk].factors[1] = b_of(a.gate_up, a.down.adapter, 1, chunk).half(column);
      own[chunk].factors[2] = a_of(a.down, a.down.adapter, 0, chunk).half(column);
    }
    const int64_t first = int64_t{index} * kBlockRows, end = least(a.down.rows, first + kBlockRows);
    int turn = 0;
    for (int64_t row = first; row < end; row += kTileRows, turn ^= 1) {
      const LoraTile tile = tile_at(a.down, row);
      if (row + kTileRows < end) prefetch_tile(a, row + kTileRows, strip);
      derive(a, tile, column, own, shared.d_low[turn][warp_index()]);
      sync_block();
      add_d_low(a.gate_up, tile, shared.d_low[turn]);
    }
    NORIA_UNROLL
    for (int i = 0; i < 3 * kChunks; ++i) {
      own[i / 3].gradients[i % 3].write(shared.gradient, warp_index() * kSlabColumns);
      sync_block();
      add_gradient(a, i % 3 == 2 ? a.down.parts[0].d_a : a.gate_up.parts[i % 3].d_b, i / 3, strip, shared);
      sync_block();
    }
  }

  // Few warps fit a multiprocessor, too few to keep the memory busy while they compute.
  static NORIA_DEVICE void prefetch_tile(const Args& a, int64_t first_row, int strip) {
    const int64_t row = first_row + lane_index() / 2;
    const int column = strip * lora::kColumns + lane_index() % 2 * kLineValues;
    if (warp_index() > 2 || row >= a.down.rows || column >= a.down.width) return;
    prefetch((warp_index() == 2 ? a.down.d_x : a.gate_up.parts[warp_index()].out)[row] + column);
  }

  template <class Sums>
  static NORIA_DEVICE void derive(const Args& a, const LoraTile& tile, int column, Three (&own)[kChunks], Sums& d_low) {
    using namespace lora;
    using namespace adapted;
    const int width = a.down.width;
    const Band bands[3] = {band(a.gate_up.parts[0].out, width, tile), band(a.gate_up.parts[1].out, width, tile),
                           band(a.down.d_x, width, tile)};
    // Gate, up and the product's gradient, which become the first two's gradients and the product.
    Slab slabs[3] = {bands[0].slab(column), bands[1].slab(column), bands[2].slab(column)};
    Narrow lows[kChunks][3];
    Expanded terms[3];
    NORIA_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      lows[chunk][0] = load_low(a.gate_up, a.gate_up.low, 1, tile, 0, chunk);
      lows[chunk][1] = load_low(a.gate_up, a.gate_up.low, 1, tile, 1, chunk);
      lows[chunk][2] = load_low(a.down, a.down.d_low, 1, tile, 0, chunk);
      issue_loads();
      NORIA_UNROLL
      for (int i = 0; i < 3; ++i) terms[i].add(lows[chunk][i], own[chunk].factors[i]);
    }
    NORIA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Floats gate = half_of(slabs[0], terms[0], half), up = half_of(slabs[1], terms[1], half);
      const SwigluGradients d = swiglu_backward(gate, up, half_of(slabs[2], terms[2], half));
      set_half(slabs[0], half, d.gate);
      set_half(slabs[1], half, d.up);
      set_half(slabs[2], half, swiglu(gate, up));
    }
    bands[0].store(slabs[0], column);
    bands[1].store(slabs[1], column);
    NORIA_UNROLL
    for (int i = 0; i < 3 * kChunks; ++i) {
      const int chunk = i / 3, part = i % 3;
      own[chunk].gradients[part].add(transpose(lows[chunk][part]), slabs[part]);
      if (part == 2) continue;
      float sums[4] = {};
      shrink(sums, slabs[part], own[chunk].factors[part]);
      d_low[part][chunk][lane_index()] = {sums[0], sums[1]};
      d_low[part][chunk][kWarp + lane_index()] = {sums[2], sums[3]};
    }
  }

  // A thread takes a pair of ranks in one row of gate or up.
  template <class Sums>
  static NORIA_DEVICE void add_d_low(const Lora& a, const LoraTile& tile, const Sums& sums) {
    static_assert(kMostThreads == kTileRows * kRankChunk);
    int part = thread_index();
    const int pair = peel(part, kMostThreads / 2), row = pair / 4;
    for (int chunk = 0; chunk < kChunks && row < tile.rows; ++chunk) {
      FloatPair sum{};
      NORIA_UNROLL
      for (const auto& warp : sums) {
        sum = {sum.first + warp[part][chunk][pair].first, sum.second + warp[part][chunk][pair].second};
      }
      atomic_add_pair(a.d_low + lora::low_place(a, 0, tile.first_row + row, part, chunk) + pair % 4 * 2,
                      sum.first * tile.scale, sum.second * tile.scale);
    }
  }

  static NORIA_DEVICE void add_gradient(const Args& a, float* to, int chunk, int strip, const Shared& shared) {
    const int column = strip * lora::kColumns + thread_index();
    for (int i = 0; i < least(kRankChunk, a.down.true_rank - chunk * kRankChunk) && column < a.down.width; ++i) {
      atomic_add(to + int64_t{chunk * kRankChunk + i} * a.down.width + column, shared.gradient[i][thread_index()]);
    }
  }
};

}  // namespace noria::model::cuda
