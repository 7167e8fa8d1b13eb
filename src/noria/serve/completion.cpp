#include "noria/serve/completion.h"

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/sync/publisher_options.h"

namespace noria::serve {
namespace {

using nlohmann::json;

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

json finish_reason(Finish finish) {
  switch (finish) {
    case Finish::kStop:
      return "stop";
    case Finish::kLength:
      return "length";
    case Finish::kAbort:
      return "abort";
    default:
      return nullptr;
  }
}

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

}  // namespace

Completion::Completion(CompletionRequest request, std::string model, net::Responder responder,
                       const ModelLimits& limits, const TextCodec& text)
    : request_(std::move(request)),
      model_(std::move(model)),
      responder_(std::move(responder)),
      limits_(limits),
      text_(text),
      id_("cmpl-" + random_id()),
      created_(std::time(nullptr)),
      choices_(request_.prompts.size() * request_.n),
      unfinished_(choices_.size()) {}

std::vector<Job> Completion::jobs() const {
  std::vector<Job> jobs(choices_.size(), request_.job);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].prompt = request_.prompts[i / request_.n];
    jobs[i].sampling.seed += i % request_.n;
  }
  return jobs;
}

void Completion::add(std::size_t index, Progress progress) {
  if (progress.finish == Finish::kError) return fail(progress.error);
  Choice& choice = choices_[index];
  if (progress.sampled) choice.sampled.push_back(std::move(*progress.sampled));
  if (progress.version) choice.versions.push_back(*progress.version);
  choice.finish = progress.finish;
  if (choice.finish != Finish::kNotYet) --unfinished_;
  if (index % request_.n == 0) cached_tokens_ += progress.cached_tokens;
  try {
    report(index);
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void Completion::report(std::size_t index) {
  if (request_.stream) {
    if (!std::exchange(streaming_, true)) responder_.begin_stream();
    responder_.write(event(net::dump_json(envelope(json::array({take_news(index)}), false))));
    if (unfinished_ > 0) return;
    if (request_.stream_usage) responder_.write(event(net::dump_json(envelope(json::array(), true))));
    responder_.write(event("[DONE]"));
    responder_.end_stream();
  } else if (unfinished_ == 0) {
    json choices = json::array();
    for (std::size_t i = 0; i < choices_.size(); ++i) choices.push_back(take_news(i));
    responder_.send(net::json_response(net::dump_json(envelope(std::move(choices), true))));
  }
}

void Completion::fail(const std::string& cause) {
  net::Response response = net::error_response(500, cause);
  if (!streaming_) return responder_.send(std::move(response));
  responder_.write(event(response.body) + event("[DONE]"));
  responder_.end_stream();
}

// The part of a choice that has not been reported yet.
json Completion::take_news(std::size_t index) {
  Choice& choice = choices_[index];
  Tokens tokens;
  for (const Sampled& sampled : choice.sampled) tokens.push_back(sampled.token);
  const bool stopped = choice.finish == Finish::kStop;

  std::string text = text_.decode ? text_.decode({tokens.begin(), tokens.end() - (stopped ? 1 : 0)}) : "";
  // The next token may complete a character that this one began.
  while (choice.finish == Finish::kNotYet && text.ends_with(kReplacementCharacter))
    text.resize(text.size() - kReplacementCharacter.size());
  json news = {{"index", index},
               {"text", text.substr(std::min(choice.sent_bytes, text.size()))},
               {"logprobs", request_.logprobs ? logprobs_of(choice) : json()},
               {"finish_reason", finish_reason(choice.finish)},
               {"stop_reason", nullptr},
               {"token_ids", nullptr},
               {"prompt_token_ids", nullptr},
               {"prompt_logprobs", nullptr}};
  if (stopped && (limits_.eos_tokens.empty() || tokens.back() != limits_.eos_tokens.front()))
    news["stop_reason"] = tokens.back();
  if (request_.return_token_ids) {
    news["token_ids"] = std::span(tokens).subspan(choice.sent_tokens);
    if (choice.sent_tokens == 0) news["prompt_token_ids"] = request_.prompts[index / request_.n];
  }
  if (choice.versions.size() == tokens.size() && !tokens.empty())
    news["token_versions"] = std::span(choice.versions).subspan(choice.sent_tokens);
  choice.sent_tokens = tokens.size();
  choice.sent_bytes = std::max(choice.sent_bytes, text.size());
  return news;
}

std::string Completion::piece(Token token) const {
  std::string text = text_.decode ? text_.decode({token}) : "";
  // vLLM's spelling for tokens as ids keeps special tokens and parts of characters apart as keys.
  if (text.empty() || text.find(kReplacementCharacter) != std::string::npos) return fmt::format("token_id:{}", token);
  return text;
}

json Completion::logprobs_of(Choice& choice) const {
  json logprobs = json::array(), tokens = json::array(), offsets = json::array(), tops = json::array();
  for (const Sampled& sampled : std::span(choice.sampled).subspan(choice.sent_tokens)) {
    const std::string text = piece(sampled.token);
    json top = json::object();
    for (const auto& [token, logprob] : sampled.top) top[piece(token)] = logprob;
    top[text] = sampled.logprob;
    logprobs.push_back(sampled.logprob);
    tokens.push_back(text);
    offsets.push_back(choice.text_offset);
    tops.push_back(std::move(top));
    choice.text_offset += std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
  }
  return {{"token_logprobs", logprobs}, {"tokens", tokens}, {"text_offset", offsets}, {"top_logprobs", tops}};
}

json Completion::envelope(json choices, bool with_usage) const {
  json reply = {
      {"id", id_}, {"object", "text_completion"}, {"created", created_}, {"model", model_}, {"usage", nullptr}};
  reply["choices"] = std::move(choices);
  if (!with_usage) return reply;
  std::size_t prompt_tokens = 0, completion_tokens = 0;
  for (const Tokens& prompt : request_.prompts) prompt_tokens += prompt.size();
  for (const Choice& choice : choices_) completion_tokens += choice.sampled.size();
  reply["usage"] = {{"prompt_tokens", prompt_tokens},
                    {"completion_tokens", completion_tokens},
                    {"total_tokens", prompt_tokens + completion_tokens},
                    {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
  return reply;
}

}  // namespace noria::serve
