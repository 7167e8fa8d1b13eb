#pragma once

#include <ATen/core/Tensor.h>

#include "noria/model/cuda/launches.h"
#include "noria/model/model.h"

// Tensors as the kernels take them. What is undefined becomes null.
namespace noria::model::fused {

template <class T>
T* data(const at::Tensor& x) {
  return x.defined() ? x.data_ptr<T>() : nullptr;
}

inline cuda::Bf16* bf16(const at::Tensor& x) {
  auto* values = reinterpret_cast<cuda::Bf16*>(data<at::BFloat16>(x));
  TORCH_INTERNAL_ASSERT(reinterpret_cast<std::uintptr_t>(values) % 16 == 0);
  return values;
}

inline const cuda::Bf16* value_of(const Parameter* parameter) { return parameter ? bf16(parameter->value) : nullptr; }

// The first dimension is the rows, and each row is contiguous.
inline cuda::Rows<cuda::Bf16> rows(const at::Tensor& x) {
  TORCH_INTERNAL_ASSERT(x.stride(-1) == 1 && x.stride(0) % 8 == 0 &&
                        (x.dim() == 2 || x.size(1) == 1 || x.stride(1) == x.size(2)));
  return {bf16(x), x.stride(0)};
}

inline cuda::Rows<float> float_rows(const at::Tensor& x) { return {data<float>(x), x.stride(0)}; }

inline int width(const at::Tensor& x) { return static_cast<int>(x.dim() == 2 ? x.size(1) : x.size(1) * x.size(2)); }

inline cuda::Heads heads(const at::Tensor& x) { return {bf16(x), x.stride(0), x.stride(1)}; }

}  // namespace noria::model::fused
