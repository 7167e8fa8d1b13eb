#pragma once

#include "noria/model/kernels.h"

// The adapters' products by the CUDA kernels. Each writes its output, and the weights' product is then added to that.
namespace noria::model::fused {

// False with no adapter, or where ranks and rows are so many that cuBLAS is faster.
bool lora_kernels_pay(std::span<const AdapterRange> ranges, std::int64_t rows);

// The words of a cuda::LoraTile. One of zeros has no rows.
inline constexpr std::int64_t kTileWords = 3;
// AdapterRows::tiles, which cover the base model's rows too.
std::vector<std::int64_t> lora_tiles(std::span<const AdapterRange> ranges, std::int64_t rows);

// Whether there are tiles, and an adapter for one of these layers.
bool has_lora_tiles(Kernels::Projections projections, const AdapterRows& adapters);

// Returns what the backward pass takes as `low`, unless that is to compute it again.
at::Tensor write_lora(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters);
void write_lora_backward(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters,
                         at::Tensor low, const at::Tensor& d_x);

}  // namespace noria::model::fused
