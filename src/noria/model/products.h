#pragma once

#include "noria/model/kernels.h"

// Matrix products by ATen. Layers whose weights and outputs both lie side by side take one product together.
namespace noria::model {

// out = left right, plus what it held if `accumulate`. It may be fp32 beside bf16 operands.
void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& out, bool accumulate,
              double scale = 1);

// Without biases or adapters.
void weight_products(const at::Tensor& x, Kernels::Projections projections, bool accumulate);
// Also adds to the gradients of the weights and biases.
void weight_products_backward(const at::Tensor& x, Kernels::Projections projections, const at::Tensor& d_x,
                              bool accumulate);

// Both add to their outputs. The forward pass returns each x A^T.
Kept adapter_products(const at::Tensor& x, Kernels::Projections projections, std::span<const AdapterRange> adapters);
void adapter_products_backward(const at::Tensor& x, Kernels::Projections projections, const Adapter& adapter,
                               const Kept& kept, const at::Tensor& d_x);

}  // namespace noria::model
