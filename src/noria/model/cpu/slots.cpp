#include "noria/model/cpu/slots.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/slots.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

constexpr int64_t kAtOnce = 4;

// Row i, or the last if there are not that many. The hardware cannot guess the rows to come, so this asks for one.
HWY_INLINE const float* fetch(const Slots& slots, int64_t i) {
  const int64_t last = std::ssize(slots.which) - 1;
  const float* later = slots.data + slots.which[std::min(i + 12, last)] * slots.stride;
  for (int64_t at = 0; at < slots.dim; at += 16) __builtin_prefetch(later + at);
  return slots.data + slots.which[std::min(i, last)] * slots.stride;
}

HWY_INLINE std::array<const float*, kAtOnce> fetch_several(const Slots& slots, int64_t i) {
  return {fetch(slots, i), fetch(slots, i + 1), fetch(slots, i + 2), fetch(slots, i + 3)};
}

}  // namespace

void gather(const Slots& slots, float* to) {
  for (int64_t i = 0; i < std::ssize(slots.which); ++i, to += slots.dim) {
    const float* row = fetch(slots, i);
    for_lanes(slots.dim, [&](auto d, int64_t at) HWY_ATTR { hn::StoreU(hn::LoadU(d, row + at), d, to + at); });
  }
}

void scatter_add(const Slots& slots, const float* from, float* to) {
  for (int64_t i = 0; i < std::ssize(slots.which); ++i, from += slots.dim) {
    float* row = to + (fetch(slots, i) - slots.data);
    for_lanes(slots.dim, [&](auto d, int64_t at) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, row + at), hn::LoadU(d, from + at)), d, row + at);
    });
  }
}

void dot_each(const Slots& slots, int64_t count, const float* queries, float* scores, int64_t score_stride) {
  const Wide d;
  const int64_t dim = slots.dim, size = std::ssize(slots.which);
  for (int64_t i = 0; i < size; i += kAtOnce) {
    const auto rows = fetch_several(slots, i);
    for (int64_t q = 0; q < count; ++q) {
      const float* query = queries + q * dim;
      hn::Vec<Wide> sums[kAtOnce] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
      int64_t at = 0;
      for (; at + kLanes <= dim; at += kLanes) {
        const auto part = hn::LoadU(d, query + at);
#pragma GCC unroll 4
        for (int64_t j = 0; j < kAtOnce; ++j) sums[j] = hn::MulAdd(part, hn::LoadU(d, rows[j] + at), sums[j]);
      }
      std::array<float, kAtOnce> last{};
      float* to = scores + q * score_stride + i;
      float* totals = i + kAtOnce <= size ? to : last.data();
      store_sums(sums, totals, false);
      for (; at < dim; ++at) {
        for (int64_t j = 0; j < kAtOnce; ++j) totals[j] += query[at] * rows[j][at];
      }
      if (totals != to) std::copy_n(totals, size - i, to);
    }
  }
}

void add_weighted(const Slots& slots, int64_t count, const float* weights, int64_t weight_stride, float* out) {
  const int64_t dim = slots.dim, size = std::ssize(slots.which);
  for (int64_t i = 0; i < size; i += kAtOnce) {
    const auto rows = fetch_several(slots, i);
    for (int64_t q = 0; q < count; ++q) {
      std::array<float, kAtOnce> weight{};
#pragma GCC unroll 4
      for (int64_t j = 0; j < kAtOnce; ++j) weight[j] = i + j < size ? weights[q * weight_stride + i + j] : 0.0F;
      float* to = out + q * dim;
      for_lanes(dim, [&](auto d, int64_t at) HWY_ATTR {
        auto sum = hn::LoadU(d, to + at);
#pragma GCC unroll 4
        for (int64_t j = 0; j < kAtOnce; ++j) sum = hn::MulAdd(hn::Set(d, weight[j]), hn::LoadU(d, rows[j] + at), sum);
        hn::StoreU(sum, d, to + at);
      });
    }
  }
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(gather);
HWY_EXPORT(scatter_add);
HWY_EXPORT(dot_each);
HWY_EXPORT(add_weighted);

void gather(const Slots& slots, float* to) { HWY_DYNAMIC_DISPATCH(gather)(slots, to); }
void scatter_add(const Slots& slots, const float* from, float* to) {
  HWY_DYNAMIC_DISPATCH(scatter_add)(slots, from, to);
}
void dot_each(const Slots& slots, std::int64_t count, const float* queries, float* scores, std::int64_t score_stride) {
  HWY_DYNAMIC_DISPATCH(dot_each)(slots, count, queries, scores, score_stride);
}
void add_weighted(const Slots& slots, std::int64_t count, const float* weights, std::int64_t weight_stride,
                  float* out) {
  HWY_DYNAMIC_DISPATCH(add_weighted)(slots, count, weights, weight_stride, out);
}

}  // namespace noria::model::cpu
#endif
