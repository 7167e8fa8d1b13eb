#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>

#include "noria/weights/tensor.h"

// Conversions between torch's tensors and the torch-free half of Noria.
namespace noria::model {

// Copies.
at::Tensor to_tensor(std::span<const std::int64_t> values, at::Device device);
at::Tensor to_tensor(std::span<const float> values, at::Device device);
at::Tensor to_tensor(std::span<const double> values, at::Device device);
at::Tensor to_tensor(const TensorView& view, at::Device device);
// Into the start of a vector that exists, without waiting for its device.
void send_to(std::span<const std::int64_t> values, const at::Tensor& vector);
// Throws BadInput unless the type is F32, BF16 or F16.
at::ScalarType scalar_type(const TensorView& view);
// Fills a contiguous tensor of the same size, on any device.
void copy_in(Bytes bytes, const at::Tensor& tensor);

// Views a contiguous host tensor of one of those types, which must outlive the view.
TensorView to_view(std::string name, const at::Tensor& tensor);
MutableTensorView to_mutable_view(std::string name, const at::Tensor& tensor);

}  // namespace noria::model
