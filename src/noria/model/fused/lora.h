#pragma once

#include "noria/model/cuda/launches.h"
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

// As the kernels take them, without `low`.
cuda::Lora layers_of(const at::Tensor& x, Kernels::Projections projections);
cuda::LoraForward with_tiles(const cuda::Lora& lora, const AdapterRows& adapters);

// The backward pass computes what was kept again, if it is left out.
Kept write_lora(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters);
void write_lora_backward(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters,
                         const Kept& kept, const at::Tensor& d_x);

// Whether the next two take this SwiGLU, which has no biases. They are Kernels::gated_linear() and mlp_backward(), and
// leave the adapter's terms out of the tape's gate and up.
bool is_adapted_swiglu(const MlpLayers& mlp, const AdapterRows& adapters);
void adapted_swiglu(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, MlpTape& tape);
void adapted_swiglu_backward(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters,
                             const MlpTape& tape, const at::Tensor& d_out, const at::Tensor& d_product,
                             const at::Tensor& d_x);

}  // namespace noria::model::fused
