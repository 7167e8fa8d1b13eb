#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <tuple>
#include <vector>

#include "areas.h"
#include "noria/base/error.h"
#include "noria/weights/tensor.h"

namespace noria::bindings {

// Arguments of these types must be marked noconvert(), or a write could go to a temporary copy.
template <class T>
using Array = nb::ndarray<nb::numpy, T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// A name, a safetensors dtype, a shape, and the bytes, which stay alive with the tuple.
using PythonTensor = std::tuple<std::string, std::string, Shape, Array<std::uint8_t>>;

inline MutableBytes bytes_of(const Array<std::uint8_t>& array) {
  return std::as_writable_bytes(std::span(array.data(), array.size()));
}

inline TensorSpec spec_of(const std::string& name, const std::string& dtype, const Shape& shape) {
  const std::optional<Dtype> known = parse_dtype(dtype);
  if (!known) throw BadInput("tensor {} has the unknown dtype {}", name, dtype);
  return {name, *known, shape};
}

inline MutableTensorView view_of(const PythonTensor& tensor) {
  const auto& [name, dtype, shape, data] = tensor;
  return {spec_of(name, dtype, shape), bytes_of(data)};
}

inline std::vector<MutableTensorView> views_of(const std::vector<PythonTensor>& tensors) {
  std::vector<MutableTensorView> views;
  views.reserve(tensors.size());
  for (const PythonTensor& tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

// The array owns the values. It needs the GIL.
inline Array<std::int64_t> to_array(std::vector<std::int64_t> values) {
  auto owned = std::make_unique<std::vector<std::int64_t>>(std::move(values));
  const nb::capsule owner(owned.get(),
                          [](void* held) noexcept { delete static_cast<std::vector<std::int64_t>*>(held); });
  std::vector<std::int64_t>& held = *owned.release();
  return {held.data(), {held.size()}, owner};
}

}  // namespace noria::bindings
