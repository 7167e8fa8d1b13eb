#include "noria/model/cpu/vectors.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/vectors.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Sums that do not wait for each other.
constexpr int64_t kApart = 4;

template <int64_t Rows>
HWY_INLINE void read_rows(int64_t n, const float* q, const float* k, const float* state, float* q_out, float* k_out) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    auto by_q = hn::LoadU(d, q_out + i), by_k = hn::LoadU(d, k_out + i);
#pragma GCC unroll 4
    for (int64_t r = 0; r < Rows; ++r) {
      const auto values = hn::LoadU(d, state + r * n + i);
      by_q = hn::MulAdd(hn::Set(d, q[r]), values, by_q);
      by_k = hn::MulAdd(hn::Set(d, k[r]), values, by_k);
    }
    __builtin_prefetch(state + 2 * Rows * n + Rows * i);
    __builtin_prefetch(state + 2 * Rows * n + Rows * i + 16);
    hn::StoreU(by_q, d, q_out + i);
    hn::StoreU(by_k, d, k_out + i);
  });
}

}  // namespace

float dot(int64_t n, const float* x, const float* y) {
  const Wide d;
  hn::Vec<Wide> sums[kApart] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  int64_t i = 0;
  for (; i + kApart * kLanes <= n; i += kApart * kLanes) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < kApart; ++j) {
      sums[j] = hn::MulAdd(hn::LoadU(d, x + i + j * kLanes), hn::LoadU(d, y + i + j * kLanes), sums[j]);
    }
  }
  float sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]))));
  for (; i < n; ++i) sum += x[i] * y[i];
  return sum;
}

void scale(int64_t n, float factor, const float* x, float* out) {
  for_lanes(
      n, [&](auto d, int64_t i) HWY_ATTR { hn::StoreU(hn::Mul(hn::Set(d, factor), hn::LoadU(d, x + i)), d, out + i); });
}

void add_scaled(int64_t n, float factor, const float* x, float* out) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::MulAdd(hn::Set(d, factor), hn::LoadU(d, x + i), hn::LoadU(d, out + i)), d, out + i);
  });
}

void add_rows(int64_t n, int64_t rows, const float* weights, const float* matrix, float* out) {
  constexpr int64_t kHeld = 8;
  const Wide d;
  int64_t i = 0;
  for (; i + kHeld * kLanes <= n; i += kHeld * kLanes) {
    hn::Vec<Wide> sums[kHeld];
#pragma GCC unroll 8
    for (int64_t j = 0; j < kHeld; ++j) sums[j] = hn::LoadU(d, out + i + j * kLanes);
    for (int64_t r = 0; r < rows; ++r) {
#pragma GCC unroll 8
      for (int64_t j = 0; j < kHeld; ++j) {
        sums[j] = hn::MulAdd(hn::Set(d, weights[r]), hn::LoadU(d, matrix + r * n + i + j * kLanes), sums[j]);
      }
    }
#pragma GCC unroll 8
    for (int64_t j = 0; j < kHeld; ++j) hn::StoreU(sums[j], d, out + i + j * kLanes);
  }
  for (int64_t r = 0; r < rows && i < n; ++r) add_scaled(n - i, weights[r], matrix + r * n + i, out + i);
}

void read_state(int64_t rows, int64_t n, const float* q, const float* k, const float* state, float* q_out,
                float* k_out) {
  std::fill_n(q_out, n, 0.0F);
  std::fill_n(k_out, n, 0.0F);
  int64_t r = 0;
  for (; r + kApart <= rows; r += kApart) read_rows<kApart>(n, q + r, k + r, state + r * n, q_out, k_out);
  for (; r < rows; ++r) read_rows<1>(n, q + r, k + r, state + r * n, q_out, k_out);
}

void write_state(int64_t rows, int64_t n, float decay, const float* k, const float* u, float* state) {
  for (int64_t r = 0; r < rows; ++r, state += n) {
    const float key = k[r];
    for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
      const auto kept = hn::Mul(hn::Set(d, decay), hn::LoadU(d, state + i));
      hn::StoreU(hn::MulAdd(hn::Set(d, key), hn::LoadU(d, u + i), kept), d, state + i);
    });
  }
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

using std::int64_t;

HWY_EXPORT(dot);
HWY_EXPORT(scale);
HWY_EXPORT(add_scaled);
HWY_EXPORT(add_rows);
HWY_EXPORT(read_state);
HWY_EXPORT(write_state);

float dot(int64_t n, const float* x, const float* y) { return HWY_DYNAMIC_DISPATCH(dot)(n, x, y); }
void scale(int64_t n, float factor, const float* x, float* out) { HWY_DYNAMIC_DISPATCH(scale)(n, factor, x, out); }
void add_scaled(int64_t n, float factor, const float* x, float* out) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(n, factor, x, out);
}
void add_rows(int64_t n, int64_t rows, const float* weights, const float* matrix, float* out) {
  HWY_DYNAMIC_DISPATCH(add_rows)(n, rows, weights, matrix, out);
}
void read_state(int64_t rows, int64_t n, const float* q, const float* k, const float* state, float* q_out,
                float* k_out) {
  HWY_DYNAMIC_DISPATCH(read_state)(rows, n, q, k, state, q_out, k_out);
}
void write_state(int64_t rows, int64_t n, float decay, const float* k, const float* u, float* state) {
  HWY_DYNAMIC_DISPATCH(write_state)(rows, n, decay, k, u, state);
}

}  // namespace noria::model::cpu
#endif
