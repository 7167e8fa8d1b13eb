#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "noria/net/server.h"
#include "noria/serve/completion_request.h"
#include "noria/serve/text_stream.h"

namespace noria::serve {

// Collects the choices of one request and answers it in vLLM's form, whole or as server-sent events.
// For one thread. The limits and the codec must outlive it.
class Completion {
 public:
  Completion(CompletionRequest request, std::string model, net::Responder responder, const ModelLimits& limits,
             const TextCodec& text);
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  ~Completion() = default;

  // One job for each choice, prompt-major, without a callback. As in vLLM, a choice's seed is the seed plus its place.
  std::vector<Job> jobs() const;
  // Returns true when the choice meets a stop string or the request has failed. Its job must then be aborted, and its
  // end passed on as usual.
  bool add(std::size_t index, Progress progress);

 private:
  struct Choice {
    TextStream text;
    AnswerReader reader{};
    std::vector<Sampled> sampled{};
    std::vector<Version> versions{};
    std::vector<std::int16_t> routes{};
    std::vector<Sampled> scored{};
    Finish finish = Finish::kNotYet;
    std::optional<std::string> stop_string{};
    // What has been reported so far.
    std::size_t sent_tokens = 0;
    std::size_t text_offset = 0;
  };

  void extend(Choice& choice, Progress progress) const;
  void report(std::size_t index);
  void fail(const std::string& cause);
  nlohmann::json take_news(std::size_t index);
  void add_replay(std::size_t index, std::span<const Sampled> fresh, nlohmann::json& news) const;
  nlohmann::json take_message(Choice& choice, const std::string& text) const;
  nlohmann::json scored_prompt(std::size_t index) const;
  nlohmann::json stop_reason(const Choice& choice) const;
  nlohmann::json envelope(nlohmann::json choices, bool with_usage) const;

  CompletionRequest request_;
  std::string model_;
  net::Responder responder_;
  const ModelLimits& limits_;
  const TextCodec& text_;
  std::string id_;
  std::int64_t created_;
  std::vector<Choice> choices_;
  std::size_t unfinished_;
  std::int64_t cached_tokens_ = 0;
  bool streaming_ = false;
  bool reported_ = false;
  bool failed_ = false;
};

}  // namespace noria::serve
