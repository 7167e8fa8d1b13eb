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

// to[i, :] = row i
void gather(const Slots& slots, float* to);
// Row i of `to`, which is laid out as the slots are, += from[i, :]
void scatter_add(const Slots& slots, const float* from, float* to);
// scores[q, i] = queries[q, :] . row i
void dot_each(const Slots& slots, std::int64_t count, const float* queries, float* scores, std::int64_t score_stride);
// out[q, :] += the sum over i of weights[q, i] * row i
void add_weighted(const Slots& slots, std::int64_t count, const float* weights, std::int64_t weight_stride, float* out);

}  // namespace noria::model::cpu
