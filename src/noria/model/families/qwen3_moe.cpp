#include <algorithm>

#include "noria/model/config/families.h"

namespace noria::model {

Config families::qwen3_moe(ConfigFile file) {
  file.defaults(R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                    "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                    "sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
                    "num_experts_per_tok": 8, "num_local_experts": 128})");
  // Every layer slides, or none does.
  file.set("layer_types", nullptr);
  Config config = decoder(file);
  AttentionSpec mixer = biased(attention(file), file);
  mixer.qk_norm = true;
  mixer.window = window(file, 0, file.flag("use_sliding_window") && file.has("sliding_window"));
  ExpertsSpec routed =
      experts(file, file.has("num_experts") ? "num_experts" : "num_local_experts", "moe_intermediate_size");
  routed.normalized = file.flag("norm_topk_prob");
  const auto dense = file.find<std::vector<std::int64_t>>("mlp_only_layers").value_or(std::vector<std::int64_t>());
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    const bool sparse = std::ranges::count(dense, i) == 0 && (i + 1) % file.size("decoder_sparse_step") == 0;
    config.layers.push_back(sparse ? layer(mixer, routed) : layer(mixer, mlp(file)));
  }
  return config;
}

}  // namespace noria::model
