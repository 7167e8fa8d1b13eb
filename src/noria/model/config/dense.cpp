#include "noria/model/config/dense.h"

namespace noria::model {

std::optional<DenseShape> dense_shape(const Config& config) {
  if (config.norm_offset != 0 || config.residual_scale != 1) return std::nullopt;
  std::optional<DenseShape> shape;
  for (const auto& [mixer, feed_forward] : config.layers) {
    const auto* a = std::get_if<AttentionSpec>(&mixer.block);
    const auto* m = std::get_if<MlpSpec>(&feed_forward.block);
    if (a == nullptr || a->window != 0 || a->scale || a->gated || 2 * std::ssize(a->rope.frequencies) != a->head_dim ||
        m == nullptr || m->activation != Activation::kSilu || !mixer.post_norm.empty() ||
        !feed_forward.post_norm.empty()) {
      return std::nullopt;
    }
    shape = {config.hidden_size, m->width, a->heads, a->kv_heads, a->head_dim, config.vocab_size};
  }
  return shape;
}

}  // namespace noria::model
