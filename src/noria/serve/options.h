#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "noria/base/types.h"
#include "noria/model/model_options.h"

namespace noria::serve {

// The names are vLLM's where it has one.
struct Options {
  model::ModelOptions model;
  std::string served_model_name;
  // A PEFT folder that belongs to the model under that name, or empty. Other adapters take its place.
  std::string adapter;
  std::string host = "127.0.0.1";
  int port = 8000;
  // Empty: every request is let in.
  std::string api_key;
  // Empty: follow no bucket.
  std::string bucket;

  // Absent: on the CPU a part of the free memory, and elsewhere what gpu_memory_utilization leaves.
  std::optional<double> kv_cache_gib;
  // How many replicas like this one, itself included, divide that part of the host's memory.
  std::int64_t colocated_replicas = 1;
  // This replica's share of the card, weights included.
  double gpu_memory_utilization = 0.9;
  // 0: the model's context, or the whole KV cache if that is less.
  std::int64_t max_model_len = 0;
  // Absent: 128 and 512 on the CPU, and elsewhere 256 and 4096.
  std::optional<std::int64_t> max_num_seqs;
  std::optional<std::int64_t> max_num_batched_tokens;
  // Completions running or waiting. Past it: 503.
  std::int64_t max_open_completions = 16384;
  // Adapters kept in memory: this many from the bucket, and this many loaded by path.
  std::int64_t max_loras = 8;
  std::int64_t max_lora_rank = 512;
};

using Decoder = std::function<std::string(const Tokens&)>;
// Takes one answer's text as it comes, and gives what is new of its message, as a JSON object. `end` is the token that
// has ended the answer, if one has.
using AnswerReader = std::function<std::string(const std::string& text, bool last, std::optional<Token> end)>;

// The tokenizer, which Python owns. Without one, prompts must be token ids and `text` is empty.
struct TextCodec {
  std::function<Tokens(const std::string&)> encode;
  Decoder decode;
  // Applies the chat template to the body of a request. Throws BadInput.
  std::function<Tokens(const std::string&)> encode_chat;
  // For a chat in which the model may call tools: text with the special tokens that mark a call, and from the request's
  // body and prompt, a maker of readers for that text. They may be used once encode_chat has accepted the body.
  Decoder decode_calls;
  std::function<std::function<AnswerReader()>(const std::string&, const Tokens&)> read_calls;
  // Ends a completion as the model's own end tokens do.
  Tokens eos_tokens;
};

}  // namespace noria::serve
