#pragma once

#include <cstdint>
#include <span>

#include "noria/model/activation.h"

// Vector kernels over one row of `n` floats, on the calling thread.
namespace noria::model::cpu {

float sum(std::int64_t n, const float* x);

// out = x / rms(x) * weight
void rms_norm(std::int64_t n, const float* x, const float* weight, float epsilon, float* out);
// Adds to `d_x`, or replaces it if it is `d_out`.
void rms_norm_backward(std::int64_t n, const float* x, const float* weight, float epsilon, const float* d_out,
                       float* d_x);

// Rotates each pair (x[i], x[i + pairs]).
void rotate(std::int64_t pairs, const float* cos, const float* sin, float* x);

// out = activation(gate) * up. The backward pass overwrites `gate` and `up` with their gradients.
void glu(Activation activation, std::int64_t n, const float* gate, const float* up, float* out);
void glu_backward(Activation activation, std::int64_t n, const float* d_out, float* gate, float* up);

// Tap j is row rows[j] of `x` times row j of `filter`. The rows of both, and of their gradients, are `stride` apart.
struct Filtered {
  std::span<const std::int64_t> rows;
  const float* x;
  const float* filter;
  std::int64_t stride;
};

// out = silu(the sum of the taps). The backward pass adds to `d_x`, and to `d_filter` unless it is null.
void convolve(std::int64_t n, const Filtered& taps, float* out);
void convolve_backward(std::int64_t n, const Filtered& taps, const float* d_out, float* d_x, float* d_filter);

struct SoftmaxStats {
  float log_normalizer;  // log sum exp(scale * x)
  float entropy;
};

// x = softmax(scale * x), for a positive scale.
SoftmaxStats softmax(std::int64_t n, float scale, float* x);

// Attention's softmax, a block of keys at a time. `top` is the largest score so far, and `total` is the sum of
// exp(score - top). Both kernels turn scores into those terms, and give what earlier terms must be multiplied by.

// A multiple of every vector's lanes.
inline constexpr std::int64_t kPadding = 16;
// The score of a key that is not seen, and the `top` before any key.
inline constexpr float kUnseen = -0x1p127F, kNoTop = kUnseen / 2;

// For one query, whose row has room for kPadding more scores.
float weigh_row(std::int64_t keys, float* scores, float& top, float& total);

// [keys, stride], of which each query is a column. Whole vectors of columns are read and written.
struct ScoreTable {
  float* data;
  std::int64_t keys, queries, stride;
};

// It multiplies `sums` itself, whose `dim` rows are laid out as the table's.
void weigh_columns(const ScoreTable& scores, float* top, float* total, std::int64_t dim, float* sums);
// Turns the scores into weights, and the weights' gradients into the scores'. `mean` is of the former, by weight.
void weigh_columns_backward(const ScoreTable& scores, const float* log_total, const float* mean, float* gradients);

}  // namespace noria::model::cpu
