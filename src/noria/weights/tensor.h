#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "noria/base/bytes.h"
#include "noria/weights/dtype.h"

namespace noria {

using Shape = std::vector<std::int64_t>;

struct TensorSpec {
  std::string name;
  Dtype dtype{};
  Shape shape;

  // Empty if a dimension is negative, the size overflows, or the elements do not fill whole bytes.
  std::optional<std::size_t> byte_size() const;
  std::size_t elements() const;
  // Such as "BF16 [576, 1536]".
  std::string describe() const;
  bool operator==(const TensorSpec&) const = default;
};

// A contiguous, row-major, little-endian tensor in memory that someone else owns. It need not be aligned.
// Build one as TensorView{{name, dtype, shape}, bytes}.
struct TensorView : TensorSpec {
  Bytes data;
};

struct MutableTensorView : TensorSpec {
  MutableBytes data;
};

std::vector<TensorView> read_only(std::span<const MutableTensorView> tensors);

// Throws BadInput for a repeated name, or for data that does not fit its shape.
std::vector<TensorView> sorted_by_name(std::span<const TensorView> tensors);
// Looks a name up in tensors that are sorted by name. Null if it is absent.
const TensorView* find_tensor(std::span<const TensorView> tensors, std::string_view name);

}  // namespace noria
