#pragma once

#include "noria/model/cuda/lora.cuh"
#include "noria/model/cuda/swiglu.cuh"

// Linear layers and their adapters in one launch, for so few rows that the time goes to reading the weights. Those are
// the wide matrix and the rows the narrow one. A block takes 16 outputs of a layer, or of both gate and up, and its
// warps share the inputs. An adapter is linear, so each warp expands its own share of x A^T and none waits for another.
namespace noria::model::cuda {

template <int kGroups, bool kGated>
struct Kernel<FewRows<kGroups, kGated>> {
  static constexpr int kParts = kGated ? 2 : 1, kSlabs = kGated ? 2 : 4, kColumns = kSlabs * kSlabColumns;
  static constexpr int kWarps = kGated ? 8 : 12, kMostThreads = kWarps * kWarp, kLeastBlocks = kGated ? 2 : 1;
  // The weights are on their way while the kernels before this one run.
  static constexpr bool kAwaitsItself = true;
  using Shared = float[kWarps][kParts][kGroups * kRowGroup][kTileRows + 4];
  using Sums = float[kParts][kGroups][4];

  struct Place {
    int part, output;
  };

  static Grid grid(const Products& a) {
    int64_t blocks = 0;
    for (int i = 0; i < (kGated ? 1 : a.part_count); ++i) blocks += divide_up(a.parts[i].width, kTileRows);
    return {blocks, least(divide_up(a.width, kColumns), kWarps) * kWarp};
  }

  static NORIA_DEVICE void run(const Products& a, Shared& shared) {
    Place at{0, block_index() * kTileRows};
    while (at.output >= a.parts[at.part].width) at.output -= divide_up(a.parts[at.part++].width, kTileRows) * kTileRows;
    NORIA_UNROLL
    for (int p = 0; p < kParts; ++p) prefetch_all(weights(a, at, p));
    Sums sums = {};
    add<true>(a, at, a.tile_count > 0 ? a.tiles[0] : LoraTile{}, 0, sums);
    for (int i = 0; i < a.tile_count; ++i) {
      const LoraTile tile = a.tiles[i];
      for (int chunk = i == 0 ? 1 : 0; chunk * kRankChunk < tile.rank; ++chunk) add<false>(a, at, tile, chunk, sums);
    }
    NORIA_UNROLL
    for (int i = 0; i < kParts * kGroups * 4; ++i) {
      const int p = i / 4 / kGroups, group = i / 4 % kGroups;
      shared[warp_index()][p][row_of(group, i)][lane_row() + i % 4 / 2 * 8] = sums[p][group][i % 4];
    }
    sync_block();
    write(a, at, shared);
  }

  static NORIA_DEVICE int row_of(int group, int i) { return group * kRowGroup + lane_pair() + i % 2; }

  static NORIA_DEVICE Band weights(const Products& a, const Place& at, int p) {
    return {{const_cast<Bf16*>(a.weights[at.part + p]) + int64_t{at.output} * a.width, a.width},
            least(kTileRows, a.parts[at.part].width - at.output),
            a.width};
  }

  static NORIA_DEVICE void prefetch_all(const Band& contiguous) {
    const int end = contiguous.rows * contiguous.width;
    for (int i = thread_index() * kLineValues; i < end; i += block_threads() * kLineValues) {
      prefetch(contiguous.first.data + i);
    }
  }

  // One chunk of the tile's ranks, and with it the weights.
  template <bool kWeights>
  static NORIA_DEVICE void add(const Products& a, const Place& at, const LoraTile& tile, int chunk, Sums& sums) {
    const bool adapted = tile.rank > 0;
    std::uint32_t expanding[kParts][2] = {};
    NORIA_UNROLL
    for (int i = 0; i < 2 * kParts; ++i) {
      const int output = at.output + i % 2 * 8 + lane_pair();
      if (!adapted || output >= a.parts[at.part].width) continue;
      const Band b = lora::b_of(a, tile, at.part + i / 2, chunk);
      expanding[i / 2][i % 2] = *reinterpret_cast<const std::uint32_t*>(b.first[lane_row()] + output);
    }
    // The first part's ranks are its upper rows, and the second's its lower ones.
    float low[kGroups][4] = {};
    for (int column = warp_index() * kColumns; column < a.width; column += block_threads() / kWarp * kColumns) {
      Slab slabs[kParts][kSlabs], factors[kSlabs] = {};
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) {
        const int first = column + i * kSlabColumns;
        NORIA_UNROLL
        for (int p = 0; p < kParts; ++p) {
          if (kWeights) slabs[p][i] = weights(a, at, p).slab(first);
          if (adapted)
            (p == 0 ? factors[i].upper : factors[i].lower) = lora::a_of(a, tile, at.part + p, chunk).half(first);
        }
      }
      await_earlier();
      Packed x[kGroups][kSlabs];
      NORIA_UNROLL
      for (int i = 0; i < kGroups * kSlabs; ++i) {
        x[i / kSlabs][i % kSlabs] = Band{a.x, static_cast<int>(a.rows), a.width}.half(
            column + i % kSlabs * kSlabColumns, i / kSlabs * kRowGroup);
      }
      issue_loads();
      NORIA_UNROLL
      for (int i = 0; i < kGroups * kSlabs; ++i) {
        const int group = i % kGroups, slab = i / kGroups;
        NORIA_UNROLL
        for (int p = 0; p < kParts; ++p) {
          if (kWeights) shrink(sums[p][group], slabs[p][slab], x[group][slab]);
        }
        if (adapted) shrink(low[group], factors[slab], x[group][slab]);
      }
    }
    if (adapted) expand(tile, expanding, low, sums);
  }

  static NORIA_DEVICE void expand(const LoraTile& tile, const std::uint32_t (&factors)[kParts][2],
                                  const float (&low)[kGroups][4], Sums& sums) {
    NORIA_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const Narrow b = transpose(Narrow{factors[p][0], factors[p][1]});
      NORIA_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        float term[4] = {};
        multiply_add(term, {b.upper, b.lower, 0, 0}, transpose(round_pair(low[group][2 * p], low[group][2 * p + 1])),
                     0);
        // A choice and not a mask, so that one adapter's NaN stays out of another's rows.
        NORIA_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int row = row_of(group, i) - tile.first_row;
          if (row >= 0 && row < tile.rows) sums[p][group][i] += term[i] * tile.scale;
        }
      }
    }
  }

  static NORIA_DEVICE void write(const Products& a, const Place& at, const Shared& shared) {
    for (int item = thread_index(); item < a.rows * kTileRows; item += block_threads()) {
      const int row = item / kTileRows, output = at.output + item % kTileRows;
      if (output >= a.parts[at.part].width) continue;
      float sums[kParts] = {};
      NORIA_UNROLL
      for (int p = 0; p < kParts; ++p) {
        NORIA_UNROLL
        for (int warp = 0; warp < kWarps; ++warp) {
          if (warp < block_threads() / kWarp) sums[p] += shared[warp][p][row][item % kTileRows];
        }
        a.parts[at.part + p].out[row][output] = round_one(sums[p]);
      }
      if (kGated) a.product[row][output] = round_one(swiglu(sums[0], sums[kParts - 1]));
    }
  }
};

}  // namespace noria::model::cuda
