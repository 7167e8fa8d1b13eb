#include "noria/model/config/families.h"

namespace noria::model {

Config families::qwen3_5_moe_text(ConfigFile file) {
  file.defaults(R"({"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
                    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})");
  Config config = qwen3_5_text(file);
  ExpertsSpec routed = experts(file, "num_experts", "moe_intermediate_size");
  routed.shared = mlp(file, "shared_expert_intermediate_size");
  for (LayerSpec& layer : config.layers) layer.feed_forward.block = routed;
  return config;
}

}  // namespace noria::model
