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
// A multiple of every vector's lanes.
inline constexpr std::int64_t kPadding = 16;
// The same for the first `visible` of each row in x[rows, width], and zero for the rest. kPadding divides the width.
void masked_softmax(std::int64_t rows, std::int64_t visible, std::int64_t width, float scale, float* x);
// Turns the gradient of softmax's result into the gradient of its argument.
void softmax_backward(std::int64_t n, float scale, const float* probabilities, float* gradient);

}  // namespace noria::model::cpu
