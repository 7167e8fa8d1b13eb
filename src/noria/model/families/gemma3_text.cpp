#include <cmath>

#include "noria/model/config/families.h"

namespace noria::model {

namespace {

// Layers with a window have a RoPE of their own, and the keys of transformers 4 stretch only the other.
ConfigFile gemma_rope(const ConfigFile& file, bool slides) {
  ConfigFile parameters = file.section("rope_parameters").section(slides ? "sliding_attention" : "full_attention");
  if (!slides) parameters.update(file.section("rope_scaling"));
  if (!parameters.has("rope_theta")) {
    parameters.set("rope_theta", file.get<double>(slides ? "rope_local_base_freq" : "rope_theta"));
  }
  // transformers does not look for this among one kind of layer's parameters.
  parameters.set("truncate", true);
  return parameters;
}

}  // namespace

// attn_logit_softcapping has no effect in transformers, and so has none here.
Config families::gemma3_text(ConfigFile file) {
  file.defaults(R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                    "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                    "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                    "sliding_window_pattern": 6, "rope_theta": 1000000, "rope_local_base_freq": 10000,
                    "pad_token_id": 0})");
  file.require("use_bidirectional_attention", false);
  file.require("partial_rotary_factor", 1);
  Config config = decoder(file);
  config.norm_offset = 1;
  config.embedding_scale = std::sqrt(config.hidden_size);
  config.logit_cap = file.find<double>("final_logit_softcapping");
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    const bool slides =
        has_layer_type(file, i, "sliding_attention").value_or((i + 1) % file.size("sliding_window_pattern") != 0);
    AttentionSpec mixer = biased(attention(file, gemma_rope(file, slides)), file);
    mixer.qk_norm = true;
    mixer.scale = 1 / std::sqrt(file.size("query_pre_attn_scalar"));
    mixer.window = window(file, i, slides);
    config.layers.push_back({{"input_layernorm", "self_attn", mixer, "post_attention_layernorm"},
                             {"pre_feedforward_layernorm", "mlp", mlp(file, "intermediate_size", "hidden_activation"),
                              "post_feedforward_layernorm"}});
  }
  return config;
}

}  // namespace noria::model
