#include "noria/model/fused/trust.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/paged_attention.h"
#include "noria/model/fused/twins.h"

namespace noria::model {
namespace {

// The widest dimensions are cut to a little more than one block takes.
TrialShape trial_shape(const DenseShape& c) {
  return {c.hidden_size, std::min<std::int64_t>(c.intermediate_size, 1096), c.heads, c.kv_heads,
          c.head_dim,    std::min<std::int64_t>(c.vocab_size, 4501)};
}

std::string misfit(Fusion fusion, const DenseShape& c, at::Device device) {
  if (device.is_cuda() && !cuda::is_built()) return "this Noria was built without nvcc";
  if (device.is_cuda() && !cuda::has_bf16(device))
    return "the kernels need an Ampere GPU or later, and a driver as new as their nvcc";
  const bool on_logits = fusion == Fusion::kSoftmax || fusion == Fusion::kDraw;
  if (!on_logits && (c.hidden_size % 8 != 0 || c.intermediate_size % 8 != 0 || c.head_dim % 16 != 0)) {
    return "the model's widths are not multiples of 8, or its heads' of 16";
  }
  const bool fits = fusion == Fusion::kRmsNorm          ? c.hidden_size <= cuda::kMostNormWidth
                    : fusion == Fusion::kRope           ? c.head_dim <= cuda::kMostHeadDim
                    : fusion == Fusion::kPagedAttention ? fused::has_paged_kernel(c.head_dim)
                    : fusion == Fusion::kDraw           ? c.vocab_size <= cuda::kDrawSegment * cuda::kMostDrawSegments
                                                        : true;
  return fits ? "" : "it does not take this model's sizes";
}

}  // namespace

Objections examine_kernels(const DenseShape& shape, at::Device device,
                           const std::function<std::unique_ptr<PortableKernels>(Fusions)>& candidate) {
  Objections objections;
  for (std::size_t i = 0; i < objections.size(); ++i) {
    const auto fusion = static_cast<Fusion>(i);
    objections[i] = misfit(fusion, shape, device);
    if (!objections[i].empty()) continue;
    try {
      const double excess = disagreement(fusion, *candidate(Fusions().set(i)), trial_shape(shape), device);
      if (!(excess <= 1))
        objections[i] = fmt::format("it differs from ATen by {:.3g} times what rounding explains", excess);
    } catch (const std::exception& error) {
      const std::string cause = error.what();
      objections[i] = "it failed: " + cause.substr(0, cause.find('\n'));
    }
  }
  return objections;
}

const Objections& objections_to_kernels(const DenseShape& shape, at::Device device) {
  static std::mutex mutex;
  static std::map<std::tuple<std::string, TrialShape, std::int64_t, std::int64_t>, Objections> known;
  const std::lock_guard lock(mutex);
  const auto [found, is_new] =
      known.try_emplace({device.str(), trial_shape(shape), shape.intermediate_size, shape.vocab_size});
  Objections& objections = found->second;
  if (!is_new) return objections;
  objections = examine_kernels(shape, device, [](Fusions one) { return std::make_unique<FusedKernels>(one); });
  std::map<std::string, std::string> by_cause;
  for (std::size_t i = 0; i < objections.size(); ++i) {
    if (!objections[i].empty()) (by_cause[objections[i]] += ' ') += kFusionNames[i];
  }
  for (const auto& [cause, names] : by_cause) spdlog::warn("slower kernels take the place of{}: {}", names, cause);
  return objections;
}

std::shared_ptr<const FusedKernels> trusted_kernels(const Objections& objections) {
  Fusions fusions;
  for (std::size_t i = 0; i < objections.size(); ++i) fusions[i] = objections[i].empty();
  return std::make_shared<const FusedKernels>(fusions);
}

}  // namespace noria::model
