#pragma once

#include <array>
#include <bitset>
#include <string_view>

#include "noria/model/portable_kernels.h"

namespace noria::model {

// The CUDA kernels, in the groups that are used or not together: an operation with its derivative.
enum class Fusion { kRmsNorm, kSwiglu, kRope, kLora, kGather, kSoftmax, kPagedAttention, kDraw, kFewRows };
inline constexpr auto kFusionNames = std::to_array<std::string_view>(
    {"rms_norm", "swiglu", "rope", "lora", "gather", "softmax", "paged_attention", "draw", "few_rows"});
using Fusions = std::bitset<kFusionNames.size()>;

// For bf16 activations and weights, in a model that has a DenseShape. What is not among its fusions is left to the
// portable kernels.
class FusedKernels final : public PortableKernels {
 public:
  explicit FusedKernels(Fusions fusions) : fusions_(fusions) {}

  const Fusions& fusions() const { return fusions_; }

  AdapterRows plan_adapters(std::vector<AdapterRange> ranges, std::int64_t rows, at::Device device) const override;
  void linear_backward(const at::Tensor& x, Projections projections, const AdapterRows& adapters, const Kept& kept,
                       const at::Tensor& d_x) const override;
  Kept add_linear(const at::Tensor& x, Projection projection, const AdapterRows& adapters, const at::Tensor& residual,
                  const Norm* next) const override;
  void rms_norm(const at::Tensor& x, const Norm& norm) const override;
  void rms_norm_backward(const at::Tensor& x, const Norm& norm, const at::Tensor& d_x) const override;
  Kept project_heads(const at::Tensor& x, const HeadLayers& layer, const AdapterRows& adapters, const Projected& out,
                     const CacheSlots* cache) const override;
  void heads_backward(const HeadLayers& layer, const Projected& d) const override;
  void glu(Activation activation, const at::Tensor& gate, const at::Tensor& up, const at::Tensor& out) const override;
  void glu_backward(Activation activation, const at::Tensor& gate, const at::Tensor& up,
                    const at::Tensor& d_out) const override;
  void gated_linear(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters,
                    MlpTape& tape) const override;
  void mlp_backward(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, const MlpTape& tape,
                    const at::Tensor& d_out, const at::Tensor& d_product, const at::Tensor& d_x) const override;
  std::unique_ptr<Attention> attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                       Attention::Use use) const override;
  QueriesKeysValues gather(const QueriesKeysValues& in, const KeyCopies& copies) const override;
  void gather_backward(const QueriesKeysValues& d_gathered, const KeyCopies& copies,
                       const QueriesKeysValues& d_in) const override;
  SoftmaxStats softmax(const at::Tensor& table, double scale) const override;
  at::Tensor softmax_backward(const at::Tensor& table, double scale, const SoftmaxStats& stats, const Targets& targets,
                              const at::Tensor& weights, at::ScalarType type) const override;
  at::Tensor draw(const at::Tensor& logits, const at::Tensor& settings) const override;

 private:
  bool fuses(Fusion fusion) const { return fusions_[static_cast<std::size_t>(fusion)]; }
  // Which kernel makes an MLP's product.
  enum class Gating { kApart, kAdapted, kFewRows };
  Gating gating(const at::Tensor& x, const MlpLayers& mlp, const AdapterRows& adapters, const MlpTape& tape) const;
  Kept products(const at::Tensor& x, Projections projections, const AdapterRows& adapters) const override;

  Fusions fusions_;
};

}  // namespace noria::model
