#include "noria/store/pacing.h"

#include <algorithm>
#include <cmath>

#include "noria/store/text.h"

namespace noria::store {
namespace {

constexpr Seconds kFirstPause{0.05};
constexpr Seconds kLongestPause{3};
constexpr Seconds kMostGranted{600};
constexpr double kReservedCalls = 200;

}  // namespace

std::optional<Seconds> Backoff::after_failure(Seconds now, Seconds asked, double chance) {
  if (failures_++ == 0) first_failure_ = now;
  if (failures_ == max_attempts_ || now - first_failure_ >= patience_ + granted_) return std::nullopt;
  asked = std::clamp(asked, Seconds(0), kMostGranted - granted_);
  granted_ += asked;
  const Seconds ceiling = std::min(kFirstPause * std::exp2(static_cast<double>(failures_ - 1)), kLongestPause);
  return asked + ceiling * (1 + chance) / 2;
}

std::optional<Quota> Quota::parse(std::string_view header) {
  const std::optional<std::uint64_t> remaining = number_after(header, "r=");
  const std::optional<std::uint64_t> seconds = number_after(header, "t=");
  if (!remaining || !seconds) return std::nullopt;
  return Quota{*remaining, std::min(Seconds(*seconds), kMostGranted)};
}

Seconds Quota::poll_interval() const {
  return renewed_in / std::max(1.0, (static_cast<double>(remaining) - kReservedCalls) / 10);
}

}  // namespace noria::store
