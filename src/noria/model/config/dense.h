#pragma once

#include "noria/model/config/config.h"

namespace noria::model {

// The sizes of a model whose layers all have the one form that the CUDA kernels compute: attention over all earlier
// tokens, then SwiGLU, with plain norms and residuals.
struct DenseShape {
  std::int64_t hidden_size, intermediate_size, heads, kv_heads, head_dim, vocab_size;
};

// Absent for any other model.
std::optional<DenseShape> dense_shape(const Config& config);

}  // namespace noria::model
