#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "noria/base/types.h"
#include "noria/model/activation.h"

// A decoder as a list of blocks. Names are transformers' own, and those of blocks count from their layer.
namespace noria::model {

struct Rope {
  // Radians a position, for each rotated pair. The rest of a head stays as it is.
  std::vector<float> frequencies;
  // Of the cosines and sines.
  float amplitude = 1;

  bool operator==(const Rope&) const = default;
};

struct AttentionSpec {
  std::int64_t heads = 0, kv_heads = 0, head_dim = 0;
  Rope rope{};
  // How many tokens a query sees, with its own. 0 is all of them.
  std::int64_t window = 0;
  // Of the scores, if not 1 / sqrt(head_dim).
  std::optional<double> scale{};
  bool qkv_bias = false, output_bias = false, qk_norm = false;
  // q_proj also gives a gate for each head's output.
  bool gated = false;
};

struct MlpSpec {
  std::int64_t width = 0;
  Activation activation = Activation::kSilu;
  bool bias = false;
};

struct ExpertsSpec {
  std::int64_t experts = 0, chosen = 0;
  MlpSpec expert{};
  // Whether the chosen experts' weights sum to 1.
  bool normalized = true;
  // One more that every token meets, behind a sigmoid gate.
  std::optional<MlpSpec> shared{};
};

struct DeltaNetSpec {
  std::int64_t key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0;
  // Of the convolution.
  std::int64_t taps = 0;

  // Of a token's queries, keys and values together.
  std::int64_t width() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

// hidden += Config::residual_scale * post_norm(block(norm(hidden)))
struct StepSpec {
  std::string norm, name;
  std::variant<AttentionSpec, MlpSpec, ExpertsSpec, DeltaNetSpec> block;
  // Empty if there is none.
  std::string post_norm{};
};

// Tokens meet in the first step, and not in the second.
struct LayerSpec {
  StepSpec mixer, feed_forward;
};

struct Config {
  std::int64_t vocab_size = 0, hidden_size = 0, max_positions = 0;
  std::vector<LayerSpec> layers;
  double norm_epsilon = 0;
  // Added to the weights of the norms.
  double norm_offset = 0;
  double embedding_scale = 1, residual_scale = 1, logit_scale = 1;
  // logits = cap * tanh(logits / cap)
  std::optional<double> logit_cap;
  bool tied_embeddings = false;
  // Reading its embedding gives that no gradient.
  std::optional<Token> pad_token;
  Tokens eos_tokens;
  // Where AutoModelForCausalLM puts the decoder, and so what an adapter calls it.
  std::string module_prefix = "model.";
  // The starts of the names of tensors that text never meets, such as a vision tower's.
  std::vector<std::string> unused_prefixes;
};

// Reads config.json and generation_config.json in the spelling of transformers 4 or 5. Throws BadInput, naming the key,
// for anything that the decoder would not compute as transformers does.
Config read_config(const std::filesystem::path& folder);

}  // namespace noria::model
