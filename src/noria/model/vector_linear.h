#pragma once

#include "noria/model/kernels.h"

// Kernels::linear and its derivative for the CPU. Each is two parallel loops: the adapters' narrow products, and then
// the weights, biases and adapters of all the layers at once.
namespace noria::model {

inline float* floats(const at::Tensor& x) {
  TORCH_INTERNAL_ASSERT(x.is_cpu() && x.is_contiguous());
  return x.data_ptr<float>();
}

// The type in which activations meet the weights. The adapters' products and all the sums are fp32.
enum class Products { kF32, kBF16 };

// While an adapter trains, it keeps the scaled x A^T of its layers.
Kept vector_linear(const at::Tensor& x, std::span<const Kernels::Projection> projections,
                   std::span<const AdapterRange> adapters, bool accumulate, Products products);
void vector_linear_backward(const at::Tensor& x, std::span<const Kernels::Projection> projections,
                            const Adapter* adapter, const Kept& kept, const at::Tensor& d_x, Products products);

// Each is one parallel loop over all the experts.
void vector_grouped_linear(const at::Tensor& x, Kernels::Groups groups, Kernels::GroupedProjections projections,
                           Products products);
void vector_grouped_linear_backward(Kernels::Groups groups, Kernels::GroupedProjections projections,
                                    const at::Tensor& d_x, Products products);
void vector_grouped_gradients(const at::Tensor& x, Kernels::Groups groups, Kernels::GroupedProjections projections);

}  // namespace noria::model
