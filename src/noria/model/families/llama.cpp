#include "noria/model/config/families.h"

namespace noria::model {

Config families::llama(ConfigFile file) {
  file.defaults(R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "max_position_embeddings": 2048})");
  Config config = decoder(file);
  MlpSpec feed_forward = mlp(file);
  feed_forward.bias = file.flag("mlp_bias");
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    // Refuses any other type.
    has_layer_type(file, i, "full_attention");
    config.layers.push_back(layer(biased(attention(file), file), feed_forward));
  }
  return config;
}

}  // namespace noria::model
