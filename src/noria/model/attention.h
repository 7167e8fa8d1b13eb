#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <optional>
#include <tuple>
#include <vector>

#include "noria/base/layout.h"

namespace noria::model {

// Whatever a backward pass needs from its forward pass beside the inputs and outputs.
using Kept = std::vector<at::Tensor>;

// Queries are [tokens, heads, dim]; keys and values are [slots, kv_heads, dim], and may have a Cache's strides.
struct QueriesKeysValues {
  at::Tensor q, k, v;
};

struct HeadShape {
  std::int64_t heads, kv_heads, dim;
  // The activations' type and device.
  at::TensorOptions options;
  // As in AttentionSpec.
  std::int64_t window = 0;
  std::optional<double> scale{};

  double score_scale() const { return scale.value_or(1 / std::sqrt(static_cast<double>(dim))); }
  bool operator==(const HeadShape& other) const {
    return std::tie(heads, kv_heads, dim, window, scale) ==
           std::tie(other.heads, other.kv_heads, other.dim, other.window, other.scale);
  }
};

// Causal attention of each span of one layout over its own slots. It is planned once, and used by every layer.
class Attention {
 public:
  // Only training goes backward, and only in serving are the slots a Cache's.
  enum class Use { kTraining, kScoring, kServing };

  virtual ~Attention() = default;
  // Fills `out`, or replaces it by a tensor like it.
  virtual Kept forward(const QueriesKeysValues& in, at::Tensor& out) const = 0;
  virtual void backward(const QueriesKeysValues& in, const at::Tensor& out, const Kept& kept, const at::Tensor& d_out,
                        const QueriesKeysValues& d_in) const = 0;
};

}  // namespace noria::model
