#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/model/lora_options.h"
#include "noria/model/model.h"

namespace noria::model {

// Adds scale * x A^T B^T to a linear layer. Both factors lie with the rank first, which gives every product of the
// forward and backward passes a long contiguous dimension.
struct LoraFactors {
  Parameter a;             // [r, in]
  Parameter b_transposed;  // [r, out]
  // Both in the model's compute type. In bf16 they lie in Adapter::packed.
  at::Tensor cast_a{}, cast_b{};
};

struct Adapter {
  LoraOptions options;
  // By Linear::index.
  std::vector<std::optional<LoraFactors>> factors;

  // For a model that computes in bf16: each layer's factors from Linear::factor_offset times the padded rank, with
  // zeros for the padding and for the layers that have none.
  at::Tensor packed{};

  double scale() const;
  // A multiple of 8, as tensor cores need it.
  std::int64_t padded_rank() const { return (options.r + 7) / 8 * 8; }
  // Call it whenever the factors have changed. The last layer is the head, which has no room unless it has factors.
  void cast(std::span<const Linear> linears, at::TensorOptions to);
  void cast(const Model& model) { cast(model.linears(), at::dtype(model.compute_type()).device(model.device())); }
};

// Consecutive rows that use one adapter. Rows in no range use the base model.
struct AdapterRange {
  const Adapter* adapter;
  std::int64_t first_row;
  std::int64_t rows;
};

// The same adapter, or none if it is null, for every row.
inline std::vector<AdapterRange> all_rows(const Adapter* adapter, std::int64_t rows) {
  if (adapter == nullptr) return {};
  return {{adapter, 0, rows}};
}

// PEFT's start, which leaves the model's output as it is. Throws BadInput for a target that matches no linear layer.
Adapter new_adapter(const Model& model, const LoraOptions& options, std::uint64_t seed);

}  // namespace noria::model
