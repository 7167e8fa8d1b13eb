#pragma once

#include <cmath>

#include "noria/model/cuda/launches.h"

#ifdef __CUDACC__
#include "noria/model/cuda/intrinsics.cuh"
#else
#include "noria/model/cuda/emulator.h"
#endif

// What the kernels share. nvcc compiles them for a GPU, and the host's compiler for the emulator.
namespace noria::model::cuda {

// Grids have one dimension, which alone may pass 65,535.
struct Grid {
  int64_t blocks;
  int threads;
};

// Each has kMostThreads, its Shared memory, grid(args) and run(args, shared).
template <class Args>
struct Kernel;

struct NoShared {};

// The bf16 values in a line of the cache.
inline constexpr int kLineValues = 64;

// Finite, so that a weight of zero makes it vanish.
inline constexpr float kLowest = -1e30F;

template <class T>
NORIA_ANYWHERE constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
NORIA_ANYWHERE constexpr T most(T a, T b) {
  return a < b ? b : a;
}
template <class T>
NORIA_ANYWHERE constexpr T divide_up(T count, int each) {
  return (count + each - 1) / each;
}
inline int whole_warps(int threads, int limit) { return least(divide_up(threads, kWarp) * kWarp, limit); }

// Takes the fastest remaining dimension off a flat index.
NORIA_DEVICE int peel(int& index, int size) {
  const int place = index % size;
  index /= size;
  return place;
}

NORIA_DEVICE int lane_index() { return thread_index() % kWarp; }
NORIA_DEVICE int warp_index() { return thread_index() / kWarp; }

// Eight bf16 values, as one access moves them.
struct alignas(16) Packed {
  std::uint32_t pairs[4];
};

struct Floats {
  float at[8];
};

NORIA_DEVICE Packed load_packed(const Bf16* from, bool wanted = true) {
  count_bytes(wanted ? sizeof(Packed) : 0);
  return wanted ? *reinterpret_cast<const Packed*>(from) : Packed{};
}
NORIA_DEVICE void store(const Packed& values, Bf16* to) {
  count_bytes(sizeof(Packed));
  *reinterpret_cast<Packed*>(to) = values;
}

// The same from a row that may be null.
NORIA_DEVICE Packed load_packed(const Bf16* row, int column, bool wanted) {
  return wanted && row != nullptr ? load_packed(row + column) : Packed{};
}

NORIA_DEVICE Floats widen(const Packed& values) {
  Floats wide;
  NORIA_UNROLL
  for (int i = 0; i < 4; ++i) {
    wide.at[2 * i] = float_of_bits(values.pairs[i] << 16);
    wide.at[2 * i + 1] = float_of_bits(values.pairs[i] & 0xFFFF0000U);
  }
  return wide;
}

NORIA_DEVICE Packed narrow(const Floats& values) {
  Packed packed;
  NORIA_UNROLL
  for (int i = 0; i < 4; ++i) packed.pairs[i] = round_pair(values.at[2 * i], values.at[2 * i + 1]);
  return packed;
}

NORIA_DEVICE Floats load(const Bf16* from, bool wanted = true) { return widen(load_packed(from, wanted)); }
NORIA_DEVICE void store(const Floats& values, Bf16* to) { store(narrow(values), to); }
NORIA_DEVICE Bf16 round_one(float value) { return static_cast<Bf16>(round_pair(value, 0)); }

// The values of(0) to of(7).
template <class Of>
NORIA_DEVICE Floats each(const Of& of) {
  Floats values;
  NORIA_UNROLL
  for (int i = 0; i < 8; ++i) values.at[i] = of(i);
  return values;
}

NORIA_DEVICE Floats operator+(const Floats& a, const Floats& b) {
  return each([&](int i) { return a.at[i] + b.at[i]; });
}
NORIA_DEVICE Floats operator-(const Floats& a, const Floats& b) {
  return each([&](int i) { return a.at[i] - b.at[i]; });
}
NORIA_DEVICE Floats operator*(const Floats& a, const Floats& b) {
  return each([&](int i) { return a.at[i] * b.at[i]; });
}
NORIA_DEVICE Floats operator*(const Floats& a, float b) {
  return each([&](int i) { return a.at[i] * b; });
}

NORIA_DEVICE float dot(const Floats& a, const Floats& b) {
  float sum = 0;
  NORIA_UNROLL
  for (int i = 0; i < 8; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

// Over each run of `lanes` lanes, a power of two. The whole warp calls it.
NORIA_DEVICE float lanes_sum(float value, int lanes = kWarp) {
  for (int step = lanes / 2; step > 0; step /= 2) value += shuffle_xor(value, step);
  return value;
}

// Every thread of the block calls it and gets the result. `scratch` is free again on return.
template <class Combine>
NORIA_DEVICE float block_reduce(float value, float (&scratch)[kWarp], const Combine& combine) {
  NORIA_UNROLL
  for (int step = kWarp / 2; step > 0; step /= 2) value = combine(value, shuffle_xor(value, step));
  if (lane_index() == 0) scratch[warp_index()] = value;
  sync_block();
  value = scratch[0];
  for (int warp = 1; warp < block_threads() / kWarp; ++warp) value = combine(value, scratch[warp]);
  sync_block();
  return value;
}

NORIA_DEVICE float block_sum(float value, float (&scratch)[kWarp]) {
  return block_reduce(value, scratch, [](float a, float b) { return a + b; });
}
NORIA_DEVICE float block_max(float value, float (&scratch)[kWarp]) {
  return block_reduce(value, scratch, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace noria::model::cuda
