#pragma once

#include "noria/model/cuda/slab.cuh"

// An adapter's products, for all the layers that read one input. Each activation is read once for 8 ranks. The
// adapter's term is written first and the weights' product is added to it, so it is never rounded into a larger sum.
namespace noria::model::cuda {
namespace lora {

// A warp takes this many slabs side by side.
inline constexpr int kSlabs = 4, kColumns = kSlabs * kSlabColumns;
inline constexpr int kWarps = 8;

NORIA_ANYWHERE int strips(int width) { return divide_up(width, kColumns); }
NORIA_ANYWHERE int chunks(const Lora& a) { return a.rank / kRankChunk; }

NORIA_ANYWHERE int output_strips(const Lora& a) {
  int count = 0;
  for (int i = 0; i < a.part_count; ++i) count += strips(a.parts[i].width);
  return count;
}

// Returns the part, and makes `strip` count within it.
NORIA_DEVICE int part_of(const Lora& a, int& strip) {
  int part = 0;
  while (strip >= strips(a.parts[part].width)) strip -= strips(a.parts[part++].width);
  return part;
}

NORIA_DEVICE Band band(const Rows<Bf16>& matrix, int width, const LoraTile& tile) {
  return {{matrix[tile.first_row], matrix.stride}, tile.rows, width};
}

NORIA_DEVICE Band factor(const LoraTile& tile, int64_t offset, int width, int chunk) {
  return {{const_cast<Bf16*>(tile.factors) + offset * tile.rank + int64_t{chunk} * kRankChunk * width, width},
          kRankChunk,
          width};
}
NORIA_DEVICE Band a_of(const Lora& a, const LoraTile& tile, int part, int chunk) {
  return factor(tile, a.parts[part].offset, a.width, chunk);
}
NORIA_DEVICE Band b_of(const Lora& a, const LoraTile& tile, int part, int chunk) {
  return factor(tile, a.parts[part].offset + a.width, a.parts[part].width, chunk);
}

NORIA_DEVICE int64_t low_place(const Lora& a, int split, int row, int part, int chunk) {
  return ((split * a.rows + row) * a.part_count + part) * a.rank + chunk * kRankChunk;
}

// Sums the splits, `kAtOnce` at a time. What lies outside is read from the edge and dropped, since a branch around each
// load would make their waits add up.
template <int kAtOnce = 1>
NORIA_DEVICE Narrow load_low(const Lora& a, const float* low, int splits, const LoraTile& tile, int part, int chunk) {
  float sums[4] = {};
  NORIA_NO_UNROLL
  for (int first = 0; first < splits; first += kAtOnce) {
    NORIA_UNROLL
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const int split = first + i / 2, row = lane_row() + i % 2 * 8;
      const int64_t place =
          low_place(a, least(split, splits - 1), tile.first_row + least(row, tile.rows - 1), part, chunk);
      const FloatPair pair = *reinterpret_cast<const FloatPair*>(low + place + lane_pair());
      const auto counts = static_cast<float>(split < splits && row < tile.rows);
      sums[i % 2 * 2] += counts * pair.first;
      sums[i % 2 * 2 + 1] += counts * pair.second;
    }
  }
  return round_narrow(sums);
}

// A warp's [16, 128] of a sum of narrow products.
struct Expansion {
  int column;
  Expanded slabs[kSlabs] = {};

  template <class Low>
  NORIA_DEVICE void add(const Band& factor, const Low& low) {
    Packed factors[kSlabs];
    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i) factors[i] = factor.half(column + i * kSlabColumns);
    const Narrow narrow = low();
    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i) slabs[i].add(narrow, factors[i]);
  }

  NORIA_DEVICE void store(const Band& to) const {
    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i) to.store(slabs[i].rounded(), column + i * kSlabColumns);
  }
};

NORIA_DEVICE LoraTile tile_at(const LoraBackward& a, int64_t row) {
  LoraTile tile = a.adapter;
  tile.first_row = static_cast<int>(row);
  tile.rows = static_cast<int>(least<int64_t>(kTileRows, a.rows - row));
  return tile;
}

// A block's share of a factor's gradient: one strip, for as many rows as still leave the GPU enough blocks.
class Gradient {
 public:
  using Shared = float[kWarps][kRankChunk][kColumns + 4];

  static NORIA_ANYWHERE int block_rows(const Lora& a, int strips) {
    constexpr int kLeast = kWarps * kTileRows, kEnoughBlocks = 1024;
    return kLeast * static_cast<int>(least<int64_t>(8, 1 + a.rows / kLeast * strips / kEnoughBlocks));
  }
  static NORIA_ANYWHERE int64_t row_blocks(const Lora& a, int strips) {
    return divide_up(a.rows, block_rows(a, strips));
  }

  NORIA_DEVICE Gradient(const Lora& a, int strips, int row_block, int strip)
      : first_(int64_t{row_block} * block_rows(a, strips)),
        end_(least(a.rows, first_ + block_rows(a, strips))),
        column_(strip * kColumns) {}

  // Sums low^T wide. `visit` sees each tile and its slabs.
  template <class Visit>
  NORIA_DEVICE void sum(const LoraBackward& a, const Rows<Bf16>& wide, int width, const float* low, int splits,
                        int part, int chunk, const Visit& visit) {
    for (int64_t row = first_ + warp_index() * kTileRows; row < end_; row += kWarps * kTileRows) {
      const LoraTile tile = tile_at(a, row);
      Slab slabs[kSlabs];
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) slabs[i] = band(wide, width, tile).slab(column_ + i * kSlabColumns);
      const Narrow transposed = transpose(load_low(a, low, splits, tile, part, chunk));
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) outers_[i].add(transposed, slabs[i]);
      visit(tile, slabs);
    }
  }

  NORIA_DEVICE void add_to(float* gradient, int ranks, int width, int chunk, Shared& shared) const {
    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i) outers_[i].write(shared[warp_index()], i * kSlabColumns);
    sync_block();
    for (int item = thread_index(); item < kRankChunk * kColumns; item += block_threads()) {
      const int row = item / kColumns, rank = chunk * kRankChunk + row, column = column_ + item % kColumns;
      float sum = 0;
      NORIA_UNROLL
      for (const auto& own : shared) sum += own[row][item % kColumns];
      if (rank < ranks && column < width) atomic_add(gradient + int64_t{rank} * width + column, sum);
    }
  }

 private:
  int64_t first_, end_;
  int column_;
  Outer outers_[kSlabs];
};

}  // namespace lora

// A block takes one chunk of ranks for one tile, and its warps share the columns.
template <>
struct Kernel<LoraShrink> {
  static constexpr int kWarps = kShrinkColumns / lora::kColumns, kMostThreads = kWarps * kWarp, kLeastBlocks = 1;
  static constexpr bool kAwaitsItself = true;
  using Shared = float[kWarps][kTileRows * kRankChunk];

  static Grid grid(const LoraShrink& a) {
    return {int64_t{a.tile_count} * a.splits * a.part_count * lora::chunks(a),
            least(lora::strips(a.width), kWarps) * kWarp};
  }

  static NORIA_DEVICE void run(const LoraShrink& a, Shared& shared) {
    using namespace lora;
    int index = block_index();
    const int chunk = peel(index, chunks(a)), part = peel(index, a.part_count), split = peel(index, a.splits);
    const LoraTile tile = a.tiles[index];
    if (tile.rows == 0 || chunk * kRankChunk >= tile.rank) return;
    const int warps = block_threads() / kWarp;
    const Band x = band(a.x, a.width, tile), factor = a_of(a, tile, part, chunk);
    float sums[4] = {};
    for (int strip = split * warps + warp_index(); strip < strips(a.width); strip += a.splits * warps) {
      Slab slabs[kSlabs];
      Packed factors[kSlabs];
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) factors[i] = factor.half(strip * kColumns + i * kSlabColumns);
      await_earlier();
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) slabs[i] = x.slab(strip * kColumns + i * kSlabColumns);
      issue_loads();
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) shrink(sums, slabs[i], factors[i]);
    }
    NORIA_UNROLL
    for (int i = 0; i < 4; ++i)
      shared[warp_index()][(lane_row() + i / 2 * 8) * kRankChunk + lane_pair() + i % 2] = sums[i];
    sync_block();
    await_earlier();
    for (int item = thread_index(); item < tile.rows * kRankChunk; item += block_threads()) {
      float sum = 0;
      for (int warp = 0; warp < warps; ++warp) sum += shared[warp][item];
      const int64_t place = low_place(a, split, tile.first_row + item / kRankChunk, part, chunk) + item % kRankChunk;
      a.low[place] = sum * tile.scale;
      if (split == 0) a.d_low[place] = 0;
    }
  }
};

template <>
struct Kernel<LoraExpand> {
  static constexpr int kWarps = 4, kMostThreads = kWarps * kWarp, kLeastBlocks = 3;
  static constexpr bool kAwaitsItself = true;
  using Shared = NoShared;

  static Grid grid(const LoraExpand& a) {
    return {divide_up(int64_t{a.tile_count} * lora::output_strips(a), kWarps), kMostThreads};
  }

  static NORIA_DEVICE void run(const LoraExpand& a, Shared& /*shared*/) {
    using namespace lora;
    int index = block_index() * kWarps + warp_index();
    int strip = peel(index, output_strips(a));
    if (index >= a.tile_count) return;
    const int part = part_of(a, strip);
    const LoraTile tile = a.tiles[index];
    Expansion expansion{strip * kColumns};
    for (int chunk = 0; chunk * kRankChunk < tile.rank; ++chunk) {
      expansion.add(b_of(a, tile, part, chunk), [&] {
        await_earlier();
        return a.splits == 1 ? load_low(a, a.low, 1, tile, part, chunk)
                             : load_low<6>(a, a.low, a.splits, tile, part, chunk);
      });
    }
    await_earlier();
    expansion.store(band(a.parts[part].out, a.parts[part].width, tile));
  }
};

template <>
struct Kernel<LoraShrinkBackward> {
  static constexpr int kMostThreads = lora::kWarps * kWarp, kLeastBlocks = 2;
  using Shared = lora::Gradient::Shared;

  static Grid grid(const LoraBackward& a) {
    const int strips = lora::output_strips(a);
    return {lora::Gradient::row_blocks(a, strips) * strips * lora::chunks(a), kMostThreads};
  }

  static NORIA_DEVICE void run(const LoraBackward& a, Shared& shared) {
    using namespace lora;
    int index = block_index();
    const int chunk = peel(index, chunks(a));
    int strip = peel(index, output_strips(a));
    const int part = part_of(a, strip);
    const LoraPart& own = a.parts[part];
    if (own.d_b == nullptr) return;
    Packed factors[kSlabs];
    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i)
      factors[i] = b_of(a, a.adapter, part, chunk).half(strip * kColumns + i * kSlabColumns);
    Gradient gradient(a, output_strips(a), index, strip);
    gradient.sum(a, own.out, own.width, a.low, a.splits, part, chunk, [&](const LoraTile& tile, const auto& slabs) {
      float sums[4] = {};
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) shrink(sums, slabs[i], factors[i]);
      NORIA_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const int row = lane_row() + i * 4;
        if (row >= tile.rows) continue;
        atomic_add_pair(a.d_low + low_place(a, 0, tile.first_row + row, part, chunk) + lane_pair(),
                        sums[i] * tile.scale, sums[i + 1] * tile.scale);
      }
    });
    gradient.add_to(own.d_b, a.true_rank, own.width, chunk, shared);
  }
};

// The first blocks sum A's gradients, and the rest write d_x.
template <>
struct Kernel<LoraExpandBackward> {
  static constexpr int kMostThreads = lora::kWarps * kWarp, kLeastBlocks = 2;
  using Shared = lora::Gradient::Shared;

  static NORIA_ANYWHERE int summing_blocks(const Lora& a) {
    const int strips = lora::strips(a.width);
    return static_cast<int>(lora::Gradient::row_blocks(a, strips)) * strips * a.part_count * lora::chunks(a);
  }

  static Grid grid(const LoraBackward& a) {
    const int64_t warps = divide_up(a.rows, kTileRows) * lora::strips(a.width);
    return {summing_blocks(a) + divide_up(warps, lora::kWarps), kMostThreads};
  }

  static NORIA_DEVICE void run(const LoraBackward& a, Shared& shared) {
    if (block_index() < summing_blocks(a)) return sum(a, block_index(), shared);
    write(a, (block_index() - summing_blocks(a)) * lora::kWarps + warp_index());
  }

  static NORIA_DEVICE void sum(const LoraBackward& a, int index, Shared& shared) {
    using namespace lora;
    const int chunk = peel(index, chunks(a)), part = peel(index, a.part_count), strip = peel(index, strips(a.width));
    if (a.parts[part].d_a == nullptr) return;
    Gradient gradient(a, strips(a.width), index, strip);
    gradient.sum(a, a.x, a.width, a.d_low, 1, part, chunk, [](const auto&...) {});
    gradient.add_to(a.parts[part].d_a, a.true_rank, a.width, chunk, shared);
  }

  static NORIA_DEVICE void write(const LoraBackward& a, int index) {
    using namespace lora;
    Expansion expansion{peel(index, strips(a.width)) * kColumns};
    if (int64_t{index} * kTileRows >= a.rows) return;
    const LoraTile tile = tile_at(a, int64_t{index} * kTileRows);
    for (int part = 0; part < a.part_count; ++part) {
      for (int chunk = 0; chunk < chunks(a); ++chunk) {
        expansion.add(a_of(a, tile, part, chunk), [&] { return load_low(a, a.d_low, 1, tile, part, chunk); });
      }
    }
    expansion.store(band(a.d_x, a.width, tile));
  }
};

}  // namespace noria::model::cuda
