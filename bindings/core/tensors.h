#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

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

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline MutableBytes bytes_of(const Array<std::uint8_t>& array) {
  return std::as_writable_bytes(std::span(array.data(), array.size()));
}

inline MutableTensorView view_of(const PythonTensor& tensor) {
  const auto& [name, dtype, shape, data] = tensor;
  const std::optional<Dtype> known = parse_dtype(dtype);
  if (!known) throw BadInput("tensor {} has the unknown dtype {}", name, dtype);
  return {{name, *known, shape}, bytes_of(data)};
}

inline std::vector<MutableTensorView> views_of(const std::vector<PythonTensor>& tensors) {
  std::vector<MutableTensorView> views;
  views.reserve(tensors.size());
  for (const PythonTensor& tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

}  // namespace noria::bindings
