#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#include "noria/model/cuda/launches.h"

#define NORIA_DEVICE inline
#define NORIA_UNROLL
#define NORIA_NO_UNROLL

// Blocks, warps and tensor cores on the host, so that the kernels' own source can be tested with no GPU.
namespace noria::model::cuda {

inline constexpr int kWarp = 32;

// Runs `body` as each thread of one block. A thread runs until it must wait, and a warp until the block's next barrier,
// so that a missing barrier shows at once. Odd blocks take their threads in reverse. Throws Error if the threads
// cannot all meet.
void emulate_block(int block, int threads, const std::function<void()>& body);

int thread_index();
int block_threads();
int block_index();
void sync_block();
// A kernel that has kAwaitsItself starts beside those before it. Until a thread calls this it may write nothing, and
// read only weights, adapters and what the host has sent.
inline void await_earlier() {}

// The whole warp calls these four.
// Keeps the compiler from putting off the loads before it, which would make their waits add up.
inline void issue_loads() {}
float shuffle_xor(float value, int mask);
// Of an 8 x 8 matrix of bf16, in which lane 4r + c holds the columns 2c and 2c + 1 of row r.
std::uint32_t transpose(std::uint32_t pair);
// c[16, 8] += a[16, 16] b[16, 8], from such matrices. Those of `a` are its upper left, lower left, upper right and
// lower right, and those of `b` its two halves, transposed. A lane's four sums are those places in the two halves of
// `c`.
void multiply_add(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1);

inline void atomic_add(float* to, float value) { *to += value; }

inline void atomic_add_pair(float* to, float first, float second) {
  FloatPair& pair = *reinterpret_cast<FloatPair*>(to);
  pair = {pair.first + first, pair.second + second};
}

// Returns the count before.
inline int atomic_increment(int* counter) { return (*counter)++; }
// Other blocks see this thread's earlier writes before its later ones, if they read with load_uncached().
inline void fence() {}
inline float load_uncached(const float* from) { return *from; }

// Starts to fetch its line into the cache that all blocks share. Here it reads, so that a sanitizer sees the address.
inline void prefetch(const void* from) { [[maybe_unused]] const char seen = *static_cast<const volatile char*>(from); }

inline thread_local std::int64_t bytes_moved = 0;
inline void count_bytes(int bytes) { bytes_moved += bytes; }

inline float float_of_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

// To bf16, with ties to even.
inline std::uint32_t round_pair(float low, float high) {
  const auto round = [](float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return std::isnan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// Never fused with a sum that follows, so that subtracting the same product gives exactly zero.
inline float rounded_product(float a, float b) {
  const volatile float product = a * b;
  return product;
}

inline float fast_exp(float x) { return std::exp(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }

}  // namespace noria::model::cuda
