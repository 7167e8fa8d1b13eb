#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/model/model.h"

namespace noria::train {

// An fp32 tensor that the optimizer updates in place.
struct Trained {
  std::string name;
  // Undefined on the ranks that do not own it.
  at::Tensor value{};
  at::Tensor grad{};
  // Both are the transpose of the tensor that has this name in files.
  bool transposed = false;
  // The one rank that holds the value and its moments. Absent: every rank does.
  std::optional<int> owner{};

  at::Tensor as_stored(const at::Tensor& x) const { return (transposed ? x.t() : x).contiguous().cpu(); }
  std::vector<std::int64_t> stored_shape() const { return (transposed ? grad.t() : grad).sizes().vec(); }
};

struct Trainables {
  std::vector<Trained> tensors;
  // The memory of every `grad`, as a matrix with zeros between them, so that one operation clears, sums or measures
  // all.
  at::Tensor gradient;
  // Of the narrowest type that the values are rounded to. This one is bf16's.
  double largest_value = 3.38e38;

  // Makes the gradient of each tensor, which is also that of the parameter at the same place.
  void give_gradients(std::span<model::Parameter* const> parameters);
  // Spreads the tensors evenly by size, and the same way on every rank.
  void give_owners(int ranks);
};

}  // namespace noria::train
