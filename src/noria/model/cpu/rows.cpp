#include "noria/model/cpu/rows.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/lanes-inl.h"

// After highway.h, which it does not include itself.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Beyond this, exp leaves the normal floats; subnormal results would slow every product that reads them.
constexpr float kExpLimit = 60.0F;

float inverse_rms(int64_t n, const float* x, float epsilon) {
  const float squares = sum_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, x + i);
    return hn::Mul(value, value);
  });
  return 1.0F / std::sqrt(squares / static_cast<float>(n) + epsilon);
}

template <class D, class V>
HWY_INLINE V sigmoid(D d, V x) {
  const auto exponent = hn::Clamp(hn::Neg(x), hn::Set(d, -kExpLimit), hn::Set(d, kExpLimit));
  return hn::Div(hn::Set(d, 1.0F), hn::Add(hn::Set(d, 1.0F), hn::Exp(d, exponent)));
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
    hn::StoreU(hn::Mul(across, hn::Set(d, scale)), d, d_x + i);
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

void swiglu(int64_t n, const float* gate, const float* up, float* out) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto g = hn::LoadU(d, gate + i);
    hn::StoreU(hn::Mul(hn::Mul(g, sigmoid(d, g)), hn::LoadU(d, up + i)), d, out + i);
  });
}

void swiglu_backward(int64_t n, const float* d_out, float* gate, float* up) {
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto one = hn::Set(d, 1.0F);
    const auto g = hn::LoadU(d, gate + i);
    const auto s = sigmoid(d, g);
    const auto scaled = hn::Mul(hn::LoadU(d, d_out + i), s);
    hn::StoreU(hn::Mul(hn::Mul(scaled, hn::LoadU(d, up + i)), hn::MulAdd(g, hn::Sub(one, s), one)), d, gate + i);
    hn::StoreU(hn::Mul(scaled, g), d, up + i);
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
      const auto weight = hn::IfThenZeroElse(negligible, hn::Exp(d, exponent));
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

void softmax_backward(int64_t n, float scale, const float* probabilities, float* gradient) {
  const float mean = sum_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    return hn::Mul(hn::LoadU(d, probabilities + i), hn::LoadU(d, gradient + i));
  });
  for_lanes(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto centred = hn::Mul(hn::Sub(hn::LoadU(d, gradient + i), hn::Set(d, mean)), hn::Set(d, scale));
    hn::StoreU(hn::Mul(centred, hn::LoadU(d, probabilities + i)), d, gradient + i);
  });
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(sum);
HWY_EXPORT(rms_norm);
HWY_EXPORT(rms_norm_backward);
HWY_EXPORT(rotate);
HWY_EXPORT(swiglu);
HWY_EXPORT(swiglu_backward);
HWY_EXPORT(softmax);
HWY_EXPORT(softmax_backward);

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
void swiglu(std::int64_t n, const float* gate, const float* up, float* out) {
  HWY_DYNAMIC_DISPATCH(swiglu)(n, gate, up, out);
}
void swiglu_backward(std::int64_t n, const float* d_out, float* gate, float* up) {
  HWY_DYNAMIC_DISPATCH(swiglu_backward)(n, d_out, gate, up);
}
SoftmaxStats softmax(std::int64_t n, float scale, float* x) { return HWY_DYNAMIC_DISPATCH(softmax)(n, scale, x); }
void softmax_backward(std::int64_t n, float scale, const float* probabilities, float* gradient) {
  HWY_DYNAMIC_DISPATCH(softmax_backward)(n, scale, probabilities, gradient);
}

}  // namespace noria::model::cpu
#endif
