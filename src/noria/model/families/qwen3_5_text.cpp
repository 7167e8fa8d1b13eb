#include "noria/model/config/families.h"

namespace noria::model {

// For text, the three axes of its multimodal RoPE have the same positions, which makes it a plain one.
Config families::qwen3_5_text(ConfigFile file) {
  file.defaults(R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
                    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                    "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
                    "linear_num_key_heads": 16, "linear_num_value_heads": 32})");
  // The convolution has it too.
  file.require("hidden_act", "silu");
  Config config = decoder(file);
  config.norm_offset = 1;
  // The layer that predicts a second token.
  config.unused_prefixes = {"mtp."};
  AttentionSpec full = biased(attention(file, std::nullopt, /*partial=*/true), file);
  full.qk_norm = full.gated = true;
  const DeltaNetSpec linear{file.size("linear_num_key_heads"), file.size("linear_num_value_heads"),
                            file.size("linear_key_head_dim"), file.size("linear_value_head_dim"),
                            file.size("linear_conv_kernel_dim")};
  if (linear.value_heads % linear.key_heads != 0) {
    throw BadInput("linear_num_key_heads must divide linear_num_value_heads");
  }
  for (std::int64_t i = 0; i < layer_count(file); ++i) {
    StepSpec& mixer = config.layers.emplace_back(layer(full, mlp(file))).mixer;
    if (has_layer_type(file, i, "linear_attention").value_or((i + 1) % file.size("full_attention_interval") != 0)) {
      mixer = {"input_layernorm", "linear_attn", linear};
    }
  }
  return config;
}

}  // namespace noria::model
