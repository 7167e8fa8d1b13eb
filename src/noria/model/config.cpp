#include "noria/model/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "noria/base/error.h"
#include "noria/base/files.h"

namespace noria::model {
namespace {

using nlohmann::json;

constexpr std::int64_t kMaxSize = 1 << 24;

// Null counts as absent.
template <class T>
T get(const json& object, const char* key, T fallback) {
  if (!object.contains(key) || object[key].is_null()) return fallback;
  try {
    return object[key].get<T>();
  } catch (const json::type_error&) {
    throw BadInput("{} has the wrong type: {}", key, object[key].dump());
  }
}

std::int64_t get_size(const json& object, const char* key, std::int64_t fallback = 0) {
  const auto size = get(object, key, fallback);
  if (size < 1 || size > kMaxSize) throw BadInput("{} must be given, from 1 to {}", key, kMaxSize);
  return size;
}

void require(const json& object, const char* key, const json& supported) {
  const json value = get(object, key, supported);
  if (value != supported) throw BadInput("{} = {} is not supported, only {}", key, value.dump(), supported.dump());
}

void refuse_unsupported(const json& file, const std::string& type) {
  if (type != "llama" && type != "qwen2" && type != "qwen3") {
    throw BadInput("model_type \"{}\" is not supported, only llama, qwen2 and qwen3", type);
  }
  for (const std::string& name : get(file, "architectures", std::vector<std::string>{})) {
    if (!name.ends_with("ForCausalLM")) throw BadInput("the architecture {} is not a causal language model", name);
  }
  if (!get(file, "quantization_config", json()).is_null()) throw BadInput("quantization_config is not supported");
  require(file, "hidden_act", "silu");
  require(file, "attention_dropout", 0);
  require(file, "partial_rotary_factor", 1);
  require(file, "rope_interleaved", false);
  if (!get(file, "layer_types", json()).is_null()) {
    for (const std::string& layer : get(file, "layer_types", std::vector<std::string>{})) {
      if (layer != "full_attention") throw BadInput("layer_types has {}; only full_attention is supported", layer);
    }
  } else if (get<std::int64_t>(file, "max_window_layers", 28) < get_size(file, "num_hidden_layers")) {
    require(file, "use_sliding_window", false);
  }
}

// In fp32, as transformers computes them: at long positions the last bit of a frequency shows in the logits.
std::vector<float> rope_frequencies(const json& file, std::int64_t head_dim) {
  const json rope = get(file, "rope_scaling", get(file, "rope_parameters", json::object()));
  require(rope, "partial_rotary_factor", 1);
  const auto type = get(rope, "rope_type", get<std::string>(rope, "type", "default"));
  if (type != "default" && type != "llama3") {
    throw BadInput("rope_type \"{}\" is not supported, only default and llama3", type);
  }
  const auto theta = get(rope, "rope_theta", get(file, "rope_theta", 10000.0F));
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_dim; i += 2) {
    frequencies.push_back(1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(head_dim)));
  }
  if (type == "llama3") {
    const auto factor = rope.at("factor").get<float>();
    const auto low = rope.at("low_freq_factor").get<float>();
    const auto high = rope.at("high_freq_factor").get<float>();
    const auto context = rope.at("original_max_position_embeddings").get<float>();
    for (float& frequency : frequencies) {
      const float turns = context * frequency / (2 * std::numbers::pi_v<float>);
      const float kept = std::clamp((turns - low) / (high - low), 0.0F, 1.0F);
      frequency = kept * frequency + (1 - kept) * frequency / factor;
    }
  }
  return frequencies;
}

void add_eos_tokens(const json& file, Tokens& tokens) {
  const json ids = get(file, "eos_token_id", json::array());
  for (const Token token : ids.is_array() ? ids.get<Tokens>() : Tokens{ids.get<Token>()}) {
    if (std::ranges::find(tokens, token) == tokens.end()) tokens.push_back(token);
  }
}

Config parse(const json& file) {
  const auto type = get<std::string>(file, "model_type", "");
  refuse_unsupported(file, type);
  Config config;
  config.vocab_size = get_size(file, "vocab_size");
  config.hidden_size = get_size(file, "hidden_size");
  config.intermediate_size = get_size(file, "intermediate_size");
  config.layers = get_size(file, "num_hidden_layers");
  config.heads = get_size(file, "num_attention_heads");
  const bool qwen_default = type != "llama" && !file.contains("num_key_value_heads");
  config.kv_heads = get_size(file, "num_key_value_heads", qwen_default ? 32 : config.heads);
  config.head_dim = get_size(file, "head_dim", type == "qwen3" ? 128 : config.hidden_size / config.heads);
  if (config.heads % config.kv_heads != 0) {
    throw BadInput("num_key_value_heads ({}) must divide num_attention_heads ({})", config.kv_heads, config.heads);
  }
  if (config.head_dim % 2 != 0) throw BadInput("head_dim ({}) must be even", config.head_dim);
  config.max_positions = get_size(file, "max_position_embeddings", type == "llama" ? 2048 : 32768);
  config.rms_norm_epsilon = get(file, "rms_norm_eps", 1e-6);
  config.tied_embeddings = get(file, "tie_word_embeddings", false);
  config.output_bias = type != "qwen2" && get(file, "attention_bias", false);
  config.qkv_bias = type == "qwen2" || config.output_bias;
  config.mlp_bias = type == "llama" && get(file, "mlp_bias", false);
  config.qk_norm = type == "qwen3";
  config.rope_frequencies = rope_frequencies(file, config.head_dim);
  add_eos_tokens(file, config.eos_tokens);
  return config;
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  auto path = folder / "config.json";
  try {
    Config config = parse(json::parse(read_file(path)));
    path = folder / "generation_config.json";
    if (std::filesystem::exists(path)) add_eos_tokens(json::parse(read_file(path)), config.eos_tokens);
    return config;
  } catch (const NotFound&) {
    throw BadInput("{} is not a model folder: it has no config.json", folder.string());
  } catch (const json::exception& error) {
    throw BadInput("{}: {}", path.string(), error.what());
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", path.string(), error.what());
  }
}

}  // namespace noria::model
