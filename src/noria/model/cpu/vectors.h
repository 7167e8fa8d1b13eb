#pragma once

#include <cstdint>

// Linear algebra on vectors of `n` floats and on a small matrix of such rows, on the calling thread.
namespace noria::model::cpu {

float dot(std::int64_t n, const float* x, const float* y);
// out = factor * x, which may be `out`.
void scale(std::int64_t n, float factor, const float* x, float* out);
// out += factor * x
void add_scaled(std::int64_t n, float factor, const float* x, float* out);
// out += weights[rows] matrix[rows, n]
void add_rows(std::int64_t n, std::int64_t rows, const float* weights, const float* matrix, float* out);

// Both q state and k state, for a state[rows, n] that is read once, in the order of memory.
void read_state(std::int64_t rows, std::int64_t n, const float* q, const float* k, const float* state, float* q_out,
                float* k_out);
// state = decay * state + k^T u
void write_state(std::int64_t rows, std::int64_t n, float decay, const float* k, const float* u, float* state);

}  // namespace noria::model::cpu
