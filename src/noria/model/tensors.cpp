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

// From pinned memory, a copy to a GPU does not wait for the work before it.
template <class T>
at::Tensor stage(std::span<const T> values, at::Device device) {
  at::Tensor host = at::empty({std::ssize(values)}, at::dtype<T>().pinned_memory(device.is_cuda()));
  copy_in(std::as_bytes(values), host);
  return host;
}

template <class T>
at::Tensor send(std::span<const T> values, at::Device device) {
  const at::Tensor host = stage(values, device);
  return host.to(device, host.scalar_type(), /*non_blocking=*/device.is_cuda());
}

}  // namespace

at::Tensor to_tensor(std::span<const std::int64_t> values, at::Device device) { return send(values, device); }
at::Tensor to_tensor(std::span<const float> values, at::Device device) { return send(values, device); }
at::Tensor to_tensor(std::span<const double> values, at::Device device) { return send(values, device); }

void send_to(std::span<const std::int64_t> values, const at::Tensor& vector) {
  vector.narrow(0, 0, std::ssize(values)).copy_(stage(values, vector.device()), /*non_blocking=*/vector.is_cuda());
}

at::Tensor to_tensor(const TensorView& view, at::Device device) {
  at::Tensor tensor = at::empty(view.shape, at::dtype(scalar_type(view)).device(device));
  copy_in(view.data, tensor);
  return tensor;
}

at::ScalarType scalar_type(const TensorView& view) {
  const auto* type = std::ranges::find(kTypes, view.dtype, &TypePair::first);
  if (type == kTypes.end()) {
    throw BadInput("{} is {}; only F32, BF16 and F16 weights are supported", view.name, dtype_name(view.dtype));
  }
  return type->second;
}

void copy_in(Bytes bytes, const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(bytes.size() == tensor.nbytes() && tensor.is_contiguous());
  const at::Tensor host = tensor.is_cpu() ? tensor : at::empty(tensor.sizes(), tensor.scalar_type());
  if (!bytes.empty()) std::memcpy(host.data_ptr(), bytes.data(), bytes.size());
  if (!tensor.is_cpu()) tensor.copy_(host);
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
