#pragma once

#include <cstdint>
#include <span>

// Vector kernels over keys or values that lie scattered in memory, on the calling thread.
namespace noria::model::cpu {

// Row i has `dim` floats, and starts at data + which[i] * stride.
struct Slots {
  const float* data;
  std::int64_t stride;
  std::int64_t dim;
  std::span<const std::int64_t> which;
};

struct PerQuery {
  const float* data;
  std::int64_t stride;
};

// scores[q, i] = queries[q, :] . row i, for `count` queries. Up to three more scores of each may be written.
void dot_each(const Slots& slots, std::int64_t count, PerQuery queries, float* scores, std::int64_t score_stride);
// out[q, :] += the sum over i of weights[q, i] * row i
void add_weighted(const Slots& slots, std::int64_t count, PerQuery weights, float* out, std::int64_t out_stride);

}  // namespace noria::model::cpu
