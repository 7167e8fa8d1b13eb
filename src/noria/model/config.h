#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "noria/base/types.h"

namespace noria::model {

// What the decoder needs from config.json and generation_config.json.
struct Config {
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t max_positions = 0;
  double rms_norm_epsilon = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  // Radians a position, for each of the head_dim / 2 rotated pairs.
  std::vector<float> rope_frequencies;
  Tokens eos_tokens;
};

// Reads a Llama, Qwen2 or Qwen3 folder in the spelling of transformers 4 or 5. Throws BadInput, naming the key, for
// anything that the decoder would not compute as transformers does.
Config read_config(const std::filesystem::path& folder);

}  // namespace noria::model
