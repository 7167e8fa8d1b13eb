#include "noria/model/tensors.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "noria/base/error.h"

namespace noria::model {
namespace {

using TypePair = std::pair<Dtype, at::ScalarType>;
constexpr std::array kTypes{TypePair{Dtype::kF32, at::kFloat}, TypePair{Dtype::kBF16, at::kBFloat16},
                            TypePair{Dtype::kF16, at::kHalf}};

at::Tensor copy_in(const void* data, at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  const at::Tensor host = at::empty(shape, type);
  if (host.numel() > 0) std::memcpy(host.data_ptr(), data, host.nbytes());
  return host.to(device);
}

}  // namespace

at::Tensor to_tensor(std::span<const std::int64_t> values, at::Device device) {
  return copy_in(values.data(), {std::ssize(values)}, at::kLong, device);
}

at::Tensor to_tensor(std::span<const float> values, at::Device device) {
  return copy_in(values.data(), {std::ssize(values)}, at::kFloat, device);
}

at::Tensor to_tensor(const TensorView& view, at::Device device) {
  const auto* type = std::ranges::find(kTypes, view.dtype, &TypePair::first);
  if (type == kTypes.end()) {
    throw BadInput("{} is {}; only F32, BF16 and F16 weights are supported", view.name, dtype_name(view.dtype));
  }
  return copy_in(view.data.data(), view.shape, type->second, device);
}

MutableTensorView to_mutable_view(std::string name, const at::Tensor& tensor) {
  const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &TypePair::second);
  TORCH_INTERNAL_ASSERT(tensor.is_cpu() && tensor.is_contiguous() && type != kTypes.end());
  return {{std::move(name), type->first, tensor.sizes().vec()},
          {static_cast<MutableBytes::pointer>(tensor.data_ptr()), tensor.nbytes()}};
}

TensorView to_view(std::string name, const at::Tensor& tensor) {
  const MutableTensorView view = to_mutable_view(std::move(name), tensor);
  return {view, view.data};
}

}  // namespace noria::model
