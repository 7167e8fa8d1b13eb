#include "noria/model/cpu/rows.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

static_assert(kPadding % kLanes == 0);

// Beyond this, exp leaves the normal floats; subnormal results would slow every product that reads them.
constexpr float kExpLimit = 60.0F;

float inverse_rms(int64_t n, const float* x, float epsilon) {
  const float squares = sum_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, x + i);
    return hn::Mul(value, value);
  });
  return 1.0F / std::sqrt(squares / static_cast<float>(n) + epsilon);
}

// exp(x) for |x| <= kExpLimit, within two units in the last place. Highway's own handles every float, at twice the
// cost. With x = n ln 2 + r, it is 2^n, built in the exponent's bits, times a Taylor series of exp(r) for |r| <= ln 2
// / 2.
template <class D, class V>
HWY_INLINE V bounded_exp(D d, V x) {
  const hn::RebindToSigned<D> whole;
  // Adding 1.5 * 2^23 rounds to an integer and leaves that in the low bits, here with the exponent's bias.
  const auto shift = hn::Set(d, 0x1.8p23F + 127);
  const auto rounded = hn::MulAdd(x, hn::Set(d, std::numbers::log2e_v<float>), shift);
  const auto n = hn::Sub(rounded, shift);
  // ln 2 in two parts, the first so short that its product with n is exact.
  const auto r = hn::NegMulAdd(n, hn::Set(d, -2.12194440e-4F), hn::NegMulAdd(n, hn::Set(d, 0.693359375F), x));
  auto series = hn::Set(d, 1.0F / 5040);
#pragma GCC unroll 7
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, hn::Set(d, 1 / factorial));
  }
  return hn::Mul(series, hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(whole, rounded))));
}

// exp(x) for x <= 0, and zero where that is negligible.
template <class D, class V>
HWY_INLINE V weight_of(D d, V x) {
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -kExpLimit)), bounded_exp(d, x));
}

template <class D, class V>
HWY_INLINE V sigmoid(D d, V x) {
  const auto exponent = hn::Clamp(hn::Neg(x), hn::Set(d, -kExpLimit), hn::Set(d, kExpLimit));
  return hn::Div(hn::Set(d, 1.0F), hn::Add(hn::Set(d, 1.0F), bounded_exp(d, exponent)));
}

template <class V>
struct Activated {
  V value, slope;
};

// SiLU is x sigmoid(x), and this GELU is x sigmoid(c x + 0.044715 c x^3), with c = 2 sqrt(2 / pi).
template <Activation Kind, class D, class V>
HWY_INLINE Activated<V> activate(D d, V x) {
  const auto one = hn::Set(d, 1.0F);
  auto inner = x, stretch = x;
  if constexpr (Kind == Activation::kGelu) {
    constexpr float kLinear = 1.5957691216F, kCubic = 0.044715F * kLinear;
    inner = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(d, kCubic), hn::Set(d, kLinear)));
    stretch = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(d, 3 * kCubic), hn::Set(d, kLinear)));
  }
  const auto s = sigmoid(d, inner);
  if constexpr (Kind == Activation::kSigmoid) return {s, hn::Mul(s, hn::Sub(one, s))};
  return {hn::Mul(x, s), hn::Mul(s, hn::MulAdd(stretch, hn::Sub(one, s), one))};
}

template <class Body>
HWY_INLINE void with_activation(Activation activation, const Body& body) {
  if (activation == Activation::kSilu) body(std::integral_constant<Activation, Activation::kSilu>());
  if (activation == Activation::kGelu) body(std::integral_constant<Activation, Activation::kGelu>());
  if (activation == Activation::kSigmoid) body(std::integral_constant<Activation, Activation::kSigmoid>());
}

template <class D>
HWY_INLINE auto filtered(D d, const Filtered& taps, int64_t i) {
  auto sum = hn::Zero(d);
  for (int64_t j = 0; j < std::ssize(taps.rows); ++j) {
    sum = hn::MulAdd(hn::LoadU(d, taps.x + taps.rows[j] * taps.stride + i),
                     hn::LoadU(d, taps.filter + j * taps.stride + i), sum);
  }
  return activate<Activation::kSilu>(d, sum);
}

}  // namespace

float sum(int64_t n, const float* x) {
  return sum_lanes(n, [&](auto d, int64_t i) HWY_ATTR { return hn::LoadU(d, x + i); });
}

void rms_norm(int64_t n, const float* x, const float* weight, float epsilon, float* out) {
  const float scale = inverse_rms(n, x, epsilon);
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(d, x + i), hn::Set(d, scale)), hn::LoadU(d, weight + i)), d, out + i);
  });
}

void rms_norm_backward(int64_t n, const float* x, const float* weight, float epsilon, const float* d_out, float* d_x) {
  const float scale = inverse_rms(n, x, epsilon);
  const auto weighted = [&](auto d, int64_t i)
                            HWY_ATTR { return hn::Mul(hn::LoadU(d, d_out + i), hn::LoadU(d, weight + i)); };
  const float along_x =
      sum_lanes(n, [&](auto d, int64_t i) HWY_ATTR { return hn::Mul(weighted(d, i), hn::LoadU(d, x + i)); }) * scale *
      scale / static_cast<float>(n);
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto across = hn::NegMulAdd(hn::LoadU(d, x + i), hn::Set(d, along_x), weighted(d, i));
    hn::StoreU(hn::MulAdd(across, hn::Set(d, scale), d_x == d_out ? hn::Zero(d) : hn::LoadU(d, d_x + i)), d, d_x + i);
  });
}

void rotate(int64_t pairs, const float* cos, const float* sin, float* x) {
  for_lanes(pairs, [&](auto d, int64_t i) HWY_ATTR {
    const auto first = hn::LoadU(d, x + i);
    const auto second = hn::LoadU(d, x + pairs + i);
    const auto c = hn::LoadU(d, cos + i);
    const auto s = hn::LoadU(d, sin + i);
    hn::StoreU(hn::NegMulAdd(second, s, hn::Mul(first, c)), d, x + i);
    hn::StoreU(hn::MulAdd(first, s, hn::Mul(second, c)), d, x + pairs + i);
  });
}

void glu(Activation activation, int64_t n, const float* gate, const float* up, float* out) {
  with_activation(activation, [&](auto kind) HWY_ATTR {
    for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::Mul(activate<kind>(d, hn::LoadU(d, gate + i)).value, hn::LoadU(d, up + i)), d, out + i);
    });
  });
}

void glu_backward(Activation activation, int64_t n, const float* d_out, float* gate, float* up) {
  with_activation(activation, [&](auto kind) HWY_ATTR {
    for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
      const auto [value, slope] = activate<kind>(d, hn::LoadU(d, gate + i));
      const auto d_product = hn::LoadU(d, d_out + i);
      hn::StoreU(hn::Mul(hn::Mul(d_product, hn::LoadU(d, up + i)), slope), d, gate + i);
      hn::StoreU(hn::Mul(d_product, value), d, up + i);
    });
  });
}

void convolve(int64_t n, const Filtered& taps, float* out) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR { hn::StoreU(filtered(d, taps, i).value, d, out + i); });
}

void convolve_backward(int64_t n, const Filtered& taps, const float* d_out, float* d_x, float* d_filter) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto d_sum = hn::Mul(filtered(d, taps, i).slope, hn::LoadU(d, d_out + i));
    for (int64_t j = 0; j < std::ssize(taps.rows); ++j) {
      const int64_t input = taps.rows[j] * taps.stride + i, weight = j * taps.stride + i;
      hn::StoreU(hn::MulAdd(d_sum, hn::LoadU(d, taps.filter + weight), hn::LoadU(d, d_x + input)), d, d_x + input);
      if (d_filter == nullptr) continue;
      hn::StoreU(hn::MulAdd(d_sum, hn::LoadU(d, taps.x + input), hn::LoadU(d, d_filter + weight)), d,
                 d_filter + weight);
    }
  });
}

SoftmaxStats softmax(int64_t n, float scale, float* x) {
  auto maxima = hn::Set(Wide(), x[0]);
  int64_t at = 0;
  for (; at + kLanes <= n; at += kLanes) maxima = hn::Max(maxima, hn::LoadU(Wide(), x + at));
  float top = hn::GetLane(hn::MaxOfLanes(Wide(), maxima));
  for (; at < n; ++at) top = std::max(top, x[at]);

  // Summed in short runs: a float that has reached 1 would swallow a vocabulary's many tiny terms.
  constexpr int64_t kRun = 64 * kLanes;
  double total = 0;
  double moment = 0;
  for (int64_t begin = 0; begin < n; begin += kRun) {
    const int64_t count = std::min(kRun, n - begin);
    float* run = x + begin;
    HWY_ALIGN float moments[kRun];
    total += sum_lanes(count, [&](auto d, int64_t i) HWY_ATTR {
      const auto shifted = hn::Mul(hn::Sub(hn::LoadU(d, run + i), hn::Set(d, top)), hn::Set(d, scale));
      const auto negligible = hn::Lt(shifted, hn::Set(d, -kExpLimit));
      const auto exponent = hn::IfThenZeroElse(negligible, shifted);
      const auto weight = hn::IfThenZeroElse(negligible, bounded_exp(d, exponent));
      hn::StoreU(weight, d, run + i);
      hn::StoreU(hn::Mul(weight, exponent), d, moments + i);
      return weight;
    });
    moment += sum(count, moments);
  }
  const auto inverse = static_cast<float>(1 / total);
  for_lanes(
      n, [&](auto d, int64_t i) HWY_ATTR { hn::StoreU(hn::Mul(hn::LoadU(d, x + i), hn::Set(d, inverse)), d, x + i); });
  const double log_total = std::log(total);
  return {static_cast<float>(double{top} * scale + log_total), static_cast<float>(log_total - moment / total)};
}

float weigh_row(int64_t keys, float* scores, float& top, float& total) {
  const Wide d;
  std::fill_n(scores + keys, kLanes, kUnseen);
  auto highest = hn::Set(d, top), sum = hn::Zero(d);
  for (int64_t i = 0; i < keys; i += kLanes) highest = hn::Max(highest, hn::LoadU(d, scores + i));
  highest = hn::MaxOfLanes(d, highest);
  for (int64_t i = 0; i < keys; i += kLanes) {
    const auto weight = weight_of(d, hn::Sub(hn::LoadU(d, scores + i), highest));
    hn::StoreU(weight, d, scores + i);
    sum = hn::Add(sum, weight);
  }
  const float earlier = hn::GetLane(weight_of(d, hn::Sub(hn::Set(d, top), highest)));
  top = hn::GetLane(highest);
  total = total * earlier + hn::GetLane(hn::SumOfLanes(d, sum));
  return earlier;
}

void weigh_columns(const ScoreTable& scores, float* top, float* total, int64_t dim, float* sums) {
  const Wide d;
  const auto [data, keys, queries, stride] = scores;
  for (int64_t q = 0; q < queries; q += kLanes) {
    const auto before = hn::LoadU(d, top + q);
    auto highest = before, sum = hn::Zero(d);
    for (int64_t i = 0; i < keys; ++i) highest = hn::Max(highest, hn::LoadU(d, data + i * stride + q));
    for (int64_t i = 0; i < keys; ++i) {
      const auto weight = weight_of(d, hn::Sub(hn::LoadU(d, data + i * stride + q), highest));
      hn::StoreU(weight, d, data + i * stride + q);
      sum = hn::Add(sum, weight);
    }
    const auto earlier = weight_of(d, hn::Sub(before, highest));
    hn::StoreU(highest, d, top + q);
    hn::StoreU(hn::MulAdd(hn::LoadU(d, total + q), earlier, sum), d, total + q);
    for (int64_t i = 0; i < dim; ++i) {
      hn::StoreU(hn::Mul(hn::LoadU(d, sums + i * stride + q), earlier), d, sums + i * stride + q);
    }
  }
}

void weigh_columns_backward(const ScoreTable& scores, const float* log_total, const float* mean, float* gradients) {
  const Wide d;
  const auto [data, keys, queries, stride] = scores;
  for (int64_t row = 0; row < keys * stride; row += stride) {
    for (int64_t q = 0; q < queries; q += kLanes) {
      const auto weight = weight_of(d, hn::Sub(hn::LoadU(d, data + row + q), hn::LoadU(d, log_total + q)));
      hn::StoreU(weight, d, data + row + q);
      hn::StoreU(hn::Mul(weight, hn::Sub(hn::LoadU(d, gradients + row + q), hn::LoadU(d, mean + q))), d,
                 gradients + row + q);
    }
  }
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(sum);
HWY_EXPORT(rms_norm);
HWY_EXPORT(rms_norm_backward);
HWY_EXPORT(rotate);
HWY_EXPORT(glu);
HWY_EXPORT(glu_backward);
HWY_EXPORT(convolve);
HWY_EXPORT(convolve_backward);
HWY_EXPORT(softmax);
HWY_EXPORT(weigh_row);
HWY_EXPORT(weigh_columns);
HWY_EXPORT(weigh_columns_backward);

float sum(std::int64_t n, const float* x) { return HWY_DYNAMIC_DISPATCH(sum)(n, x); }
void rms_norm(std::int64_t n, const float* x, const float* weight, float epsilon, float* out) {
  HWY_DYNAMIC_DISPATCH(rms_norm)(n, x, weight, epsilon, out);
}
void rms_norm_backward(std::int64_t n, const float* x, const float* weight, float epsilon, const float* d_out,
                       float* d_x) {
  HWY_DYNAMIC_DISPATCH(rms_norm_backward)(n, x, weight, epsilon, d_out, d_x);
}
void rotate(std::int64_t pairs, const float* cos, const float* sin, float* x) {
  HWY_DYNAMIC_DISPATCH(rotate)(pairs, cos, sin, x);
}
void glu(Activation activation, std::int64_t n, const float* gate, const float* up, float* out) {
  HWY_DYNAMIC_DISPATCH(glu)(activation, n, gate, up, out);
}
void glu_backward(Activation activation, std::int64_t n, const float* d_out, float* gate, float* up) {
  HWY_DYNAMIC_DISPATCH(glu_backward)(activation, n, d_out, gate, up);
}
void convolve(std::int64_t n, const Filtered& taps, float* out) { HWY_DYNAMIC_DISPATCH(convolve)(n, taps, out); }
void convolve_backward(std::int64_t n, const Filtered& taps, const float* d_out, float* d_x, float* d_filter) {
  HWY_DYNAMIC_DISPATCH(convolve_backward)(n, taps, d_out, d_x, d_filter);
}
SoftmaxStats softmax(std::int64_t n, float scale, float* x) { return HWY_DYNAMIC_DISPATCH(softmax)(n, scale, x); }
float weigh_row(std::int64_t keys, float* scores, float& top, float& total) {
  return HWY_DYNAMIC_DISPATCH(weigh_row)(keys, scores, top, total);
}
void weigh_columns(const ScoreTable& scores, float* top, float* total, std::int64_t dim, float* sums) {
  HWY_DYNAMIC_DISPATCH(weigh_columns)(scores, top, total, dim, sums);
}
void weigh_columns_backward(const ScoreTable& scores, const float* log_total, const float* mean, float* gradients) {
  HWY_DYNAMIC_DISPATCH(weigh_columns_backward)(scores, log_total, mean, gradients);
}

}  // namespace noria::model::cpu
#endif
