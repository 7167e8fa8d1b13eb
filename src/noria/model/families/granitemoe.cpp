#include "noria/model/config/families.h"

namespace noria::model {

Config families::granitemoe(ConfigFile file) {
  file.defaults(R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "max_position_embeddings": 2048, "embedding_multiplier": 1,
                    "logits_scaling": 1, "residual_multiplier": 1, "attention_multiplier": 1, "num_local_experts": 8,
                    "num_experts_per_tok": 2})");
  Config config = decoder(file);
  config.embedding_scale = file.get<double>("embedding_multiplier");
  config.residual_scale = file.get<double>("residual_multiplier");
  config.logit_scale = 1 / file.get<double>("logits_scaling");
  AttentionSpec mixer = biased(attention(file), file);
  mixer.scale = file.get<double>("attention_multiplier");
  if (!(*mixer.scale > 0)) throw BadInput("attention_multiplier must be above 0");
  LayerSpec each = layer(mixer, experts(file, "num_local_experts", "intermediate_size"));
  each.feed_forward.name = "block_sparse_moe";
  config.layers.assign(layer_count(file), each);
  return config;
}

}  // namespace noria::model
