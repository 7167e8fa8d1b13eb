// Helpers for the vector kernels. Highway includes this file once for each instruction set, hence the toggling guard.
#if defined(NORIA_MODEL_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NORIA_MODEL_CPU_LANES_INL_H
#undef NORIA_MODEL_CPU_LANES_INL_H
#else
#define NORIA_MODEL_CPU_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;
constexpr std::int64_t kLanes = hn::MaxLanes(Wide());

template <class D, class T>
HWY_INLINE auto load_widened(D d, const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(d, from);
  } else {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<T, D>(), from));
  }
}

// Calls body(tag, i) over [0, count): whole vectors, then the rest one lane at a time.
template <class Body>
HWY_INLINE void for_lanes(std::int64_t count, const Body& body) {
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Wide(), i);
  for (; i < count; ++i) body(Single(), i);
}

template <class T>
HWY_INLINE void widen(std::int64_t count, const T* from, float* to) {
  const Wide d;
  std::int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) hn::StoreU(load_widened(d, from + i), d, to + i);
  for (; i < count; ++i) to[i] = hn::GetLane(load_widened(Single(), from + i));
}

#if HWY_TARGET != HWY_SCALAR
// The sum of a vector's blocks of four lanes.
template <class D>
HWY_INLINE auto add_blocks(D /*d*/, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return v;
  } else {
    const hn::Half<D> half;
    return add_blocks(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}
#endif

// to[i] (+)= the sum of the lanes of vectors[i]. Four share their shuffles, and cost little more than one.
template <int Count>
HWY_INLINE void store_sums(const hn::Vec<Wide> (&vectors)[Count], float* to, bool accumulate) {
  const Wide d;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Count == 4) {
    const auto mix = [&](auto a, auto b) HWY_ATTR
        __attribute__((always_inline)) { return hn::Add(hn::InterleaveLower(d, a, b), hn::InterleaveUpper(d, a, b)); };
    const hn::FixedTag<float, 4> four;
    const auto sums = add_blocks(d, mix(mix(vectors[0], vectors[2]), mix(vectors[1], vectors[3])));
    return hn::StoreU(accumulate ? hn::Add(sums, hn::LoadU(four, to)) : sums, four, to);
  }
#endif
  for (int i = 0; i < Count; ++i) to[i] = (accumulate ? to[i] : 0.0F) + hn::GetLane(hn::SumOfLanes(d, vectors[i]));
}

// The sum of term(tag, i) over [0, count).
template <class Term>
HWY_INLINE float sum_lanes(std::int64_t count, const Term& term) {
  auto sums = hn::Zero(Wide());
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = hn::Add(sums, term(Wide(), i));
  float sum = hn::GetLane(hn::SumOfLanes(Wide(), sums));
  for (; i < count; ++i) sum += hn::GetLane(term(Single(), i));
  return sum;
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
