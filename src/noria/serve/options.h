#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "noria/base/types.h"
#include "noria/model/model_options.h"

namespace noria::serve {

// The names are vLLM's where it has one.
struct Options {
  model::ModelOptions model;
  std::string served_model_name;
  std::string host = "127.0.0.1";
  int port = 8000;
  // Empty: every request is let in.
  std::string api_key;
  // Empty: follow no bucket.
  std::string bucket;

  double kv_cache_gib = 1;
  // 0: the model's context, or the whole KV cache if that is less.
  std::int64_t max_model_len = 0;
  std::int64_t max_num_seqs = 128;
  std::int64_t max_num_batched_tokens = 512;
  // Completions running or waiting. Past it: 503.
  std::int64_t max_open_completions = 16384;
  // Adapters kept in memory: this many from the bucket, and this many loaded by path.
  std::int64_t max_loras = 8;
  std::int64_t max_lora_rank = 512;
};

// The tokenizer, which Python owns. Without one, prompts must be token ids and `text` is empty.
struct TextCodec {
  std::function<Tokens(const std::string&)> encode;
  std::function<std::string(const Tokens&)> decode;
  // Applies the chat template to the body of a request. Throws BadInput.
  std::function<Tokens(const std::string&)> encode_chat;
  // Ends a completion as the model's own end tokens do.
  Tokens eos_tokens;
};

}  // namespace noria::serve
