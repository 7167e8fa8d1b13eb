#pragma once

#include "noria/model/fused/fused_kernels.h"

namespace noria::model {

struct TrialShape {
  std::int64_t hidden, intermediate, heads, kv_heads, head_dim, vocabulary;
  std::int64_t rows = 21, rank = 11;
  // Spreads each activation's rows over more than 2^31 elements.
  bool far = false;

  auto operator<=>(const TrialShape&) const = default;
};

// Runs one fusion's operations on seeded inputs, by `candidate` in bf16 and by the portable kernels in fp32. Returns
// the largest difference over what rounding explains, so up to 1 they agree. NaN never does.
double disagreement(Fusion fusion, const PortableKernels& candidate, const TrialShape& shape, at::Device device);

}  // namespace noria::model
