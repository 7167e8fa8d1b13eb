#pragma once

#include <cstdint>

#define NORIA_DEVICE __device__ __forceinline__
#define NORIA_UNROLL _Pragma("unroll")
#define NORIA_NO_UNROLL _Pragma("unroll 1")

// The GPU's own instructions, from sm_80 on. emulator.h has the same functions, with their contracts.
namespace noria::model::cuda {

inline constexpr int kWarp = 32;

NORIA_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
NORIA_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
NORIA_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
NORIA_DEVICE void sync_block() { __syncthreads(); }

NORIA_DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

NORIA_DEVICE void issue_loads() { __syncwarp(); }

NORIA_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(0xFFFFFFFFU, value, mask); }

NORIA_DEVICE std::uint32_t transpose(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

NORIA_DEVICE void multiply_add(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

NORIA_DEVICE void atomic_add(float* to, float value) { atomicAdd(to, value); }

NORIA_DEVICE void atomic_add_pair(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(to), make_float2(first, second));
#else
  atomicAdd(to, first);
  atomicAdd(to + 1, second);
#endif
}

NORIA_DEVICE int atomic_increment(int* counter) { return atomicAdd(counter, 1); }
NORIA_DEVICE void fence() { __threadfence(); }
NORIA_DEVICE float load_uncached(const float* from) { return __ldcg(from); }

NORIA_DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

NORIA_DEVICE void count_bytes(int /*bytes*/) {}

NORIA_DEVICE float float_of_bits(std::uint32_t bits) { return __uint_as_float(bits); }

NORIA_DEVICE std::uint32_t round_pair(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

NORIA_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
NORIA_DEVICE float fast_exp(float x) { return __expf(x); }
NORIA_DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }
NORIA_DEVICE float inverse_root(float x) { return rsqrtf(x); }

}  // namespace noria::model::cuda
