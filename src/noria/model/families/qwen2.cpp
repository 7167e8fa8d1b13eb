#include "noria/model/config/families.h"

namespace noria::model {

Config families::qwen2(ConfigFile file) {
  file.defaults(R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
                    "sliding_window": 4096, "max_window_layers": 28})");
  if (!file.flag("use_sliding_window")) file.set("sliding_window", nullptr);
  Config config = decoder(file);
  AttentionSpec mixer = attention(file);
  mixer.qkv_bias = true;
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    mixer.window = window(file, i, file.has("sliding_window") && i >= file.get<std::int64_t>("max_window_layers"));
    config.layers.push_back(layer(mixer, mlp(file)));
  }
  return config;
}

}  // namespace noria::model
