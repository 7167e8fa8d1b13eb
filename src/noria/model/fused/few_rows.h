#pragma once

#include "noria/model/kernels.h"

// A decode step's linear layers, each with its adapters in one launch.
namespace noria::model::fused {

// False for more rows than that pays for, for fp32 outputs, and for adapters that have no tiles.
bool are_few_rows(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters);

// Without the biases. With `product` the projections are gate and up, and it gets their SwiGLU.
void few_rows(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters,
              const at::Tensor& product = {});

}  // namespace noria::model::fused
