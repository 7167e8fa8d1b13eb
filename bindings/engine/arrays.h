#pragma once

#include <ATen/core/Tensor.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <vector>

#include "areas.h"

namespace noria::bindings {

using Array = nb::ndarray<nb::numpy, float>;

// A NumPy copy of an fp32 tensor.
inline Array to_array(const at::Tensor& tensor) {
  auto host = std::make_unique<at::Tensor>(tensor.cpu().clone(at::MemoryFormat::Contiguous));
  const std::vector<std::size_t> shape(tensor.sizes().begin(), tensor.sizes().end());
  auto* data = host->data_ptr<float>();
  const nb::capsule owner(host.release(), [](void* held) noexcept { delete static_cast<at::Tensor*>(held); });
  return {data, shape.size(), shape.data(), owner};
}

}  // namespace noria::bindings
