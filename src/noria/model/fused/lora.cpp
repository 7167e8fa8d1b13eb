#include "noria/model/fused/lora.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <bit>

#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/arguments.h"

namespace noria::model::fused {
namespace {

using at::Tensor;
using std::int64_t;

// With fewer rows, the time goes to launches and to waiting for memory, not to bytes.
constexpr int64_t kFewRows = 512;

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

// The partial sums of x A^T, and after them room for its gradient.
Tensor new_low(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters) {
  const int64_t splits = x.size(0) <= kFewRows ? (width(x) + cuda::kShrinkColumns - 1) / cuda::kShrinkColumns : 1;
  return at::empty({splits + 1, x.size(0), std::ssize(projections), highest_rank(adapters.ranges)},
                   x.options().dtype(at::kFloat));
}

cuda::Lora lora_of(const Tensor& x, Kernels::Projections projections, const Tensor& low) {
  const int64_t splits = low.size(0) - 1;
  cuda::Lora lora{.x = rows(x),
                  .rows = x.size(0),
                  .width = width(x),
                  .parts = {},
                  .part_count = 0,
                  .low = data<float>(low),
                  .d_low = data<float>(low) + splits * low.stride(0),
                  .splits = static_cast<int>(splits),
                  .rank = static_cast<int>(low.size(3))};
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

}  // namespace

bool lora_kernels_pay(std::span<const AdapterRange> ranges, int64_t rows) {
  // Each chunk of ranks reads the activations again, though from the cache.
  constexpr int64_t kMostRank = 32;
  return !ranges.empty() && (rows <= kFewRows || highest_rank(ranges) <= kMostRank);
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
           return std::ranges::any_of(adapters.ranges, [&](const AdapterRange& range) {
             return range.adapter->factors[projection.layer.index].has_value();
           });
         });
}

Tensor write_lora(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters) {
  Tensor low = new_low(x, projections, adapters);
  const cuda::LoraForward lora = with_tiles(lora_of(x, projections, low), adapters);
  cuda::launch(x.device(), cuda::LoraShrink{lora});
  cuda::launch(x.device(), cuda::LoraExpand{lora});
  return low;
}

void write_lora_backward(const Tensor& x, Kernels::Projections projections, const AdapterRows& adapters, Tensor low,
                         const Tensor& d_x) {
  if (!low.defined()) {
    low = new_low(x, projections, adapters);
    cuda::launch(x.device(), cuda::LoraShrink{with_tiles(lora_of(x, projections, low), adapters)});
  }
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
  cuda::launch(x.device(), cuda::LoraShrinkBackward{lora});
  cuda::launch(x.device(), cuda::LoraExpandBackward{lora});
}

}  // namespace noria::model::fused
