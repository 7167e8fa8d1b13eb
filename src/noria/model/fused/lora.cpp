#include "noria/model/fused/lora.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <bit>

#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/arguments.h"
#include "noria/model/products.h"

namespace noria::model::fused {
namespace {

using at::Tensor;
using std::int64_t;

// With fewer rows, the time goes to launches and to waiting for memory, not to bytes.
constexpr int64_t kLatencyBoundRows = 512;
// Each chunk of ranks reads the activations again, though from the cache.
constexpr int64_t kMostRank = 32;
// Past this, the gradients of SwiGLU's three factors do not fit in registers.
constexpr int64_t kMostFusedRank = 16;

int64_t highest_rank(std::span<const AdapterRange> ranges) {
  int64_t rank = 0;
  for (const AdapterRange& range : ranges) rank = std::max(rank, range.adapter->padded_rank());
  return rank;
}

cuda::LoraTile tile_of(const Adapter* adapter, int64_t first, int64_t rows) {
  if (adapter == nullptr) return {nullptr, static_cast<int>(first), static_cast<int>(rows), 0, 0};
  return {bf16(adapter->packed), static_cast<int>(first), static_cast<int>(rows),
          static_cast<int>(adapter->padded_rank()), static_cast<float>(adapter->scale())};
}

int64_t splits_for(const Tensor& x) {
  return x.size(0) <= kLatencyBoundRows ? (width(x) + cuda::kShrinkColumns - 1) / cuda::kShrinkColumns : 1;
}

cuda::Lora lora_of(const Tensor& x, Kernels::Projections projections, const Tensor& low) {
  cuda::Lora lora = layers_of(x, projections);
  lora.splits = static_cast<int>(low.size(0)) - 1;
  lora.rank = static_cast<int>(low.size(3));
  lora.low = data<float>(low);
  lora.d_low = lora.low + lora.splits * low.stride(0);
  return lora;
}

// Returns the partial sums of x A^T, and after them its gradient, which is zero.
Tensor shrink(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters, int64_t splits) {
  Tensor low = at::empty({splits + 1, x.size(0), std::ssize(projections), highest_rank(adapters.ranges)},
                         x.options().dtype(at::kFloat));
  cuda::launch(x.device(), cuda::LoraShrink{with_tiles(lora_of(x, projections, low), adapters)});
  return low;
}

cuda::LoraBackward backward_of(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters,
                               const Tensor& low, const Tensor& d_x) {
  const Adapter& adapter = *adapters.only();
  cuda::LoraBackward lora{lora_of(x, projections, low), tile_of(&adapter, 0, 0), static_cast<int>(adapter.options.r),
                          rows(d_x)};
  for (cuda::LoraPart* part = lora.parts; const Kernels::Projection& projection : projections) {
    if (const auto& factors = adapter.factors[projection.layer.index]) {
      part->d_a = data<float>(factors->a.grad);
      part->d_b = data<float>(factors->b_transposed.grad);
      TORCH_INTERNAL_ASSERT(part->d_a != nullptr && part->d_b != nullptr);
    }
    ++part;
  }
  return lora;
}

Tensor kept_low(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters, const Kept& kept) {
  return kept.empty() ? shrink(x, projections, adapters, splits_for(x)) : kept.front();
}

bool is_adapted(const Linear& layer, const AdapterRows& adapters) {
  return std::ranges::any_of(
      adapters.ranges, [&](const AdapterRange& range) { return range.adapter->factors[layer.index].has_value(); });
}

}  // namespace

bool lora_kernels_pay(std::span<const AdapterRange> ranges, int64_t rows) {
  return !ranges.empty() && (rows <= kLatencyBoundRows || highest_rank(ranges) <= kMostRank);
}

std::vector<int64_t> lora_tiles(std::span<const AdapterRange> ranges, int64_t rows) {
  std::vector<int64_t> words;
  int64_t next = 0;
  const auto cover = [&](const Adapter* adapter, int64_t end) {
    for (; next < end; next = std::min(end, next + cuda::kTileRows)) {
      const cuda::LoraTile tile = tile_of(adapter, next, std::min<int64_t>(cuda::kTileRows, end - next));
      std::ranges::copy(std::bit_cast<std::array<int64_t, kTileWords>>(tile), std::back_inserter(words));
    }
  };
  for (const AdapterRange& range : ranges) {
    cover(nullptr, range.first_row);
    cover(range.adapter, range.first_row + range.rows);
  }
  cover(nullptr, rows);
  return words;
}

bool has_lora_tiles(Kernels::Projections projections, const AdapterRows& adapters) {
  return adapters.tiles.defined() && std::ranges::any_of(projections, [&](const Kernels::Projection& projection) {
           return is_adapted(projection.layer, adapters);
         });
}

cuda::Lora layers_of(const Tensor& x, Kernels::Projections projections) {
  cuda::Lora lora{};
  lora.x = rows(x), lora.rows = x.size(0), lora.width = width(x);
  TORCH_INTERNAL_ASSERT(projections.size() <= std::size(lora.parts));
  for (const auto& [layer, out] : projections) {
    lora.parts[lora.part_count++] = {rows(out), width(out), layer.factor_offset, nullptr, nullptr};
  }
  return lora;
}

cuda::LoraForward with_tiles(const cuda::Lora& lora, const AdapterRows& adapters) {
  return {lora, reinterpret_cast<const cuda::LoraTile*>(data<int64_t>(adapters.tiles)),
          static_cast<int>(adapters.tiles.size(0) / kTileWords)};
}

Kept write_lora(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters) {
  const Tensor low = shrink(x, projections, adapters, splits_for(x));
  cuda::launch(x.device(), cuda::LoraExpand{with_tiles(lora_of(x, projections, low), adapters)});
  return {low};
}

void write_lora_backward(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters,
                         const Kept& kept, const Tensor& d_x) {
  const Tensor low = kept_low(x, projections, adapters, kept);
  const cuda::LoraBackward lora = backward_of(x, projections, adapters, low, d_x);
  cuda::launch(x.device(), cuda::LoraShrinkBackward{lora});
  cuda::launch(x.device(), cuda::LoraExpandBackward{lora});
}

bool is_adapted_swiglu(const MlpLayers& mlp, const AdapterRows& adapters) {
  return adapters.tiles.defined() && highest_rank(adapters.ranges) <= kMostFusedRank &&
         is_adapted(mlp.gate, adapters) && is_adapted(mlp.up, adapters) && is_adapted(mlp.down, adapters);
}

void adapted_swiglu(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, MlpTape& tape) {
  const Kernels::Projections both{{mlp.gate, tape.gate}, {mlp.up, tape.up}};
  const Tensor low = shrink(x, both, adapters, 1);
  weight_products(x, both, false);
  cuda::launch(x.device(), cuda::AdaptedSwiglu{with_tiles(lora_of(x, both, low), adapters), rows(tape.product)});
  tape.gate_up = {low};
}

void adapted_swiglu_backward(const Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, const MlpTape& tape,
                             const Tensor& d_out, const Tensor& d_product, const Tensor& d_x) {
  const Kernels::Projections both{{mlp.gate, tape.gate}, {mlp.up, tape.up}}, down{{mlp.down, d_out}};
  const Tensor low = kept_low(tape.product, down, adapters, tape.down);
  const cuda::SwigluAndFactors all{backward_of(x, both, adapters, tape.gate_up.front(), d_x),
                                   backward_of(tape.product, down, adapters, low, d_product)};
  cuda::launch(x.device(), cuda::LoraShrinkBackward{all.down});
  weight_products_backward(tape.product, down, d_product, false);
  cuda::launch(x.device(), all.down.rank == cuda::kRankChunk ? cuda::Launch(cuda::AdaptedSwigluBackward<1>{all})
                                                             : cuda::Launch(cuda::AdaptedSwigluBackward<2>{all}));
  cuda::launch(x.device(), cuda::LoraExpandBackward{all.gate_up});
  weight_products_backward(x, both, d_x, true);
}

}  // namespace noria::model::fused
