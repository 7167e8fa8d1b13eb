#include "noria/model/config/parts.h"

#include <algorithm>

#include "noria/model/config/rope.h"

namespace noria::model {

Config decoder(const ConfigFile& file) {
  Config config;
  config.vocab_size = file.size("vocab_size");
  config.hidden_size = file.size("hidden_size");
  config.max_positions = file.size("max_position_embeddings");
  config.norm_epsilon = file.find<double>("rms_norm_eps").value_or(1e-6);
  config.tied_embeddings = file.flag("tie_word_embeddings");
  // A negative id counts from the end, as in torch.
  if (const auto pad = file.find<Token>("pad_token_id")) config.pad_token = *pad + (*pad < 0 ? config.vocab_size : 0);
  add_eos_tokens(file, config.eos_tokens);
  return config;
}

std::int64_t layer_count(const ConfigFile& file) {
  constexpr std::int64_t kMost = 4096;
  const std::int64_t count = file.size("num_hidden_layers");
  if (count > kMost) throw BadInput("num_hidden_layers is {}, past the limit of {}", count, kMost);
  return count;
}

AttentionSpec attention(const ConfigFile& file, const std::optional<ConfigFile>& rope, bool partial) {
  AttentionSpec spec{.heads = file.size("num_attention_heads")};
  spec.kv_heads = file.size("num_key_value_heads", spec.heads);
  spec.head_dim = file.size("head_dim", file.size("hidden_size") / spec.heads);
  if (spec.heads % spec.kv_heads != 0) {
    throw BadInput("num_key_value_heads ({}) must divide num_attention_heads ({})", spec.kv_heads, spec.heads);
  }
  file.require("rope_interleaved", false);
  const ConfigFile parameters = rope ? *rope : rope_parameters(file);
  if (!partial) parameters.require("partial_rotary_factor", 1);
  const double share = parameters.find<double>("partial_rotary_factor").value_or(1);
  if (!(share > 0 && share <= 1)) throw BadInput("partial_rotary_factor must be above 0 and at most 1");
  spec.rope = rope_of(parameters, static_cast<std::int64_t>(static_cast<double>(spec.head_dim) * share),
                      file.size("max_position_embeddings"));
  return spec;
}

AttentionSpec biased(AttentionSpec spec, const ConfigFile& file) {
  spec.qkv_bias = spec.output_bias = file.flag("attention_bias");
  return spec;
}

MlpSpec mlp(const ConfigFile& file, const char* width, const char* activation) {
  const std::string name = file.find<std::string>(activation).value_or("silu");
  if (name == "silu" || name == "swish") return {file.size(width), Activation::kSilu};
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return {file.size(width), Activation::kGelu};
  throw BadInput("{} = \"{}\" is not supported, only silu and gelu_pytorch_tanh", activation, name);
}

ExpertsSpec experts(const ConfigFile& file, const char* count, const char* width) {
  const ExpertsSpec spec{file.size(count), file.size("num_experts_per_tok"), mlp(file, width)};
  // A route names an expert in 16 bits.
  constexpr std::int64_t kMost = 32767;
  if (spec.chosen > spec.experts || spec.experts > kMost) {
    throw BadInput("{} ({}) must be from num_experts_per_tok ({}) to {}", count, spec.experts, spec.chosen, kMost);
  }
  return spec;
}

LayerSpec layer(const AttentionSpec& attention, const decltype(StepSpec::block)& feed_forward) {
  return {{"input_layernorm", "self_attn", attention}, {"post_attention_layernorm", "mlp", feed_forward}};
}

std::optional<bool> has_layer_type(const ConfigFile& file, std::int64_t layer, const std::string& type) {
  const auto types = file.find<std::vector<std::string>>("layer_types");
  if (!types) return std::nullopt;
  if (layer >= std::ssize(*types)) throw BadInput("layer_types is shorter than num_hidden_layers");
  const std::string& own = (*types)[layer];
  if (own != type && own != "full_attention") throw BadInput("layer_types has {}, which this family does not", own);
  return own == type;
}

std::int64_t window(const ConfigFile& file, std::int64_t layer, bool slides) {
  if (!has_layer_type(file, layer, "sliding_attention").value_or(slides)) return 0;
  const std::int64_t tokens = file.size("sliding_window");
  return tokens < file.size("max_position_embeddings") ? tokens : 0;
}

void add_eos_tokens(const ConfigFile& file, Tokens& tokens) {
  constexpr const char* kKey = "eos_token_id";
  if (!file.has(kKey)) return;
  for (const Token token :
       file.get<nlohmann::json>(kKey).is_array() ? file.get<Tokens>(kKey) : Tokens{file.get<Token>(kKey)}) {
    if (std::ranges::find(tokens, token) == tokens.end()) tokens.push_back(token);
  }
}

Config text_half(const ConfigFile& file, Config (*family)(ConfigFile)) {
  Config config = family(file.section("text_config"));
  add_eos_tokens(file, config.eos_tokens);
  for (const char* part : {"visual.", "vision_tower.", "multi_modal_projector."}) {
    config.unused_prefixes.insert(config.unused_prefixes.end(), {part, std::string("model.") + part});
  }
  return config;
}

}  // namespace noria::model
