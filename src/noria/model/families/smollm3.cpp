#include "noria/model/config/families.h"

namespace noria::model {

Config families::smollm3(ConfigFile file) {
  file.defaults(R"({"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
                    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                    "rope_theta": 2000000, "no_rope_layer_interval": 4, "tie_word_embeddings": true,
                    "pad_token_id": 128004})");
  Config config = decoder(file);
  MlpSpec feed_forward = mlp(file);
  feed_forward.bias = file.flag("mlp_bias");
  // Despite its name, a 1 there is a layer with RoPE.
  const auto listed = file.find<std::vector<int>>("no_rope_layers");
  if (listed && std::ssize(*listed) < layer_count(file)) {
    throw BadInput("no_rope_layers is shorter than num_hidden_layers");
  }
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    const bool rotates = listed ? (*listed)[i] != 0 : (i + 1) % file.size("no_rope_layer_interval") != 0;
    AttentionSpec mixer = biased(attention(file), file);
    if (!rotates) mixer.rope = {std::vector<float>(mixer.head_dim / 2)};
    mixer.window = window(file, i, !rotates && file.flag("use_sliding_window") && file.has("sliding_window"));
    config.layers.push_back(layer(mixer, feed_forward));
  }
  return config;
}

}  // namespace noria::model
