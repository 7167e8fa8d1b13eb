#include "noria/model/config/families.h"

namespace noria::model {

Config families::mistral(ConfigFile file) {
  file.defaults(R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                    "sliding_window": 4096})");
  Config config = decoder(file);
  AttentionSpec mixer = attention(file);
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    mixer.window = window(file, i, file.has("sliding_window"));
    config.layers.push_back(layer(mixer, mlp(file)));
  }
  return config;
}

}  // namespace noria::model
