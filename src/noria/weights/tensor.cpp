#include "noria/weights/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "noria/base/error.h"

namespace noria {

std::optional<std::size_t> TensorSpec::byte_size() const {
  std::size_t bits = dtype_bits(dtype);
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bits, extent, &bits)) return std::nullopt;
  }
  if (bits % 8 != 0) return std::nullopt;
  return bits / 8;
}

std::size_t TensorSpec::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<std::size_t>());
}

std::string TensorSpec::describe() const { return fmt::format("{} [{}]", dtype_name(dtype), fmt::join(shape, ", ")); }

std::vector<TensorView> read_only(std::span<const MutableTensorView> tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const MutableTensorView& tensor : tensors) views.push_back({tensor, tensor.data});
  return views;
}

std::vector<TensorView> sorted_by_name(std::span<const TensorView> tensors) {
  for (const TensorView& tensor : tensors) {
    if (tensor.byte_size() != tensor.data.size()) {
      throw BadInput("tensor {} is {} but has {} bytes", tensor.name, tensor.describe(), tensor.data.size());
    }
  }
  std::vector<TensorView> sorted(tensors.begin(), tensors.end());
  std::ranges::sort(sorted, {}, &TensorView::name);
  const auto repeated = std::ranges::adjacent_find(sorted, {}, &TensorView::name);
  if (repeated != sorted.end()) throw BadInput("tensor {} appears twice", repeated->name);
  return sorted;
}

const TensorView* find_tensor(std::span<const TensorView> tensors, std::string_view name) {
  const auto found = std::ranges::lower_bound(tensors, name, std::less(), &TensorView::name);
  return found != tensors.end() && found->name == name ? &*found : nullptr;
}

}  // namespace noria
