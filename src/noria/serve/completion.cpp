#include "noria/serve/completion.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "noria/base/error.h"
#include "noria/base/random_id.h"
#include "noria/net/api.h"
#include "noria/net/base64.h"
#include "noria/serve/logprobs.h"

namespace noria::serve {
namespace {

using nlohmann::json;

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
      id_(request_.id.value_or((request_.protocol == Protocol::kChat ? "chatcmpl-" : "cmpl-") + random_id())),
      created_(std::time(nullptr)),
      choices_(request_.prompts.size() * request_.n, {TextStream(request_.make_reader ? text.decode_calls : text.decode,
                                                                 request_.stop_strings, request_.include_stop_string)}),
      unfinished_(choices_.size()) {}

std::vector<Job> Completion::jobs() const {
  std::vector<Job> jobs(choices_.size(), request_.job);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].prompt = request_.prompts[i / request_.n];
    jobs[i].sampling.seed += i % request_.n;
  }
  return jobs;
}

bool Completion::add(std::size_t index, Progress progress) try {
  if (failed_) return true;
  if (progress.finish == Finish::kError) throw Error("{}", progress.error);
  Choice& choice = choices_[index];
  const Finish finish = progress.finish;
  if (index % request_.n == 0) cached_tokens_ += progress.cached_tokens;
  choice.routes = std::exchange(progress.routes, {});
  choice.scored = std::exchange(progress.scored, {});
  // The engine runs ahead of the text, so it may have sampled past a stop string.
  const bool had_stopped = choice.stop_string.has_value();
  if (!had_stopped) extend(choice, std::move(progress));
  if (finish != Finish::kNotYet) {
    choice.finish = choice.stop_string ? Finish::kStop : finish;
    --unfinished_;
  } else if (choice.stop_string) {
    return !had_stopped;
  }
  report(index);
  return false;
} catch (const std::exception& error) {
  fail(error.what());
  return true;
}

void Completion::extend(Choice& choice, Progress progress) const {
  if (progress.sampled) {
    if (progress.finish != Finish::kStop) choice.text.add(progress.sampled->token);
    choice.sampled.push_back(std::move(*progress.sampled));
  }
  if (progress.version) choice.versions.push_back(*progress.version);
  const bool last = progress.finish != Finish::kNotYet;
  if (!last && !request_.stream && request_.stop_strings.empty()) return;
  choice.text.decode(last);
  if (std::ssize(choice.sampled) > request_.job.min_tokens) choice.stop_string = choice.text.cut_at_stop();
}

void Completion::report(std::size_t index) {
  if (request_.stream) {
    if (!std::exchange(streaming_, true)) responder_.begin_stream();
    responder_.write(event(net::dump_json(envelope(json::array({take_news(index)}), false))));
    reported_ = true;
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
  failed_ = true;
  net::Response response = net::error_response(500, cause);
  if (!streaming_) return responder_.send(std::move(response));
  responder_.write(event(response.body) + event("[DONE]"));
  responder_.end_stream();
}

// The part of a choice that has not been reported yet.
json Completion::take_news(std::size_t index) {
  Choice& choice = choices_[index];
  const std::size_t sent = std::exchange(choice.sent_tokens, choice.sampled.size());
  const std::span<const Sampled> fresh = std::span(choice.sampled).subspan(sent);
  const std::string text = choice.text.take(choice.finish != Finish::kNotYet);
  const Spelling spell{text_, request_.tokens_as_ids};
  json news = {{"index", index},
               {"logprobs", nullptr},
               {"finish_reason", finish_reason(choice.finish)},
               {"stop_reason", stop_reason(choice)},
               {"token_ids", nullptr}};
  if (request_.protocol == Protocol::kChat) {
    json message = take_message(choice, text);
    if (sent == 0) message["role"] = "assistant";
    if (message.contains("tool_calls") && choice.finish == Finish::kStop) news["finish_reason"] = "tool_calls";
    news[request_.stream ? "delta" : "message"] = std::move(message);
    if (request_.logprobs) news["logprobs"] = chat_logprobs(fresh, spell);
  } else if (request_.protocol == Protocol::kTokens) {
    if (request_.logprobs) news["logprobs"] = chat_logprobs(fresh, spell);
  } else {
    news["text"] = text;
    news["prompt_logprobs"] = scored_prompt(index);
    news["prompt_token_ids"] =
        request_.return_token_ids && sent == 0 ? json(request_.prompts[index / request_.n]) : json();
    if (request_.logprobs) news["logprobs"] = completion_logprobs(fresh, spell, choice.text_offset);
  }
  if (request_.return_token_ids || request_.protocol == Protocol::kTokens) {
    json& ids = news["token_ids"] = json::array();
    for (const Sampled& sampled : fresh) ids.push_back(sampled.token);
  }
  if (!choice.versions.empty()) news["token_versions"] = std::span(choice.versions).subspan(sent);
  add_replay(index, fresh, news);
  return news;
}

// What a trainer needs to repeat the sampler's choices.
void Completion::add_replay(std::size_t index, std::span<const Sampled> fresh, json& news) const {
  if (request_.job.sampling.reports_candidates) {
    json& mask = news["sampling_mask"] = json::array();
    for (const Sampled& sampled : fresh) mask.push_back(sampled.candidates);
  }
  const Choice& choice = choices_[index];
  if (choice.routes.empty()) return;
  // Past a stop string the engine may have computed more. A sequence that ended while it was preempted has fewer.
  const std::int64_t computed = std::ssize(request_.prompts[index / request_.n]) + std::ssize(choice.sampled) - 1;
  const std::int64_t ids = (computed - request_.job.routes_from.value()) * limits_.route_width;
  if (ids <= std::ssize(choice.routes))
    news["routes"] = net::to_base64(std::as_bytes(std::span(choice.routes).first(ids)));
}

json Completion::take_message(Choice& choice, const std::string& text) const {
  if (!request_.make_reader) return {{"content", text}};
  if (!choice.reader) choice.reader = request_.make_reader();
  const bool has_end = choice.finish == Finish::kStop && !choice.stop_string;
  return json::parse(choice.reader(text, choice.finish != Finish::kNotYet,
                                   has_end ? std::optional(choice.sampled.back().token) : std::nullopt));
}

// Null unless it was asked for and the whole prompt has been read.
json Completion::scored_prompt(std::size_t index) const {
  const Choice& choice = choices_[index];
  if (!request_.job.scored_from || choice.sampled.empty()) return nullptr;
  return prompt_logprobs(request_.prompts[index / request_.n].size(), choice.scored, {text_, request_.tokens_as_ids});
}

json Completion::stop_reason(const Choice& choice) const {
  if (choice.stop_string) return *choice.stop_string;
  if (choice.finish != Finish::kStop) return nullptr;
  const Token token = choice.sampled.back().token;
  return limits_.eos_tokens.empty() || token != limits_.eos_tokens.front() ? json(token) : json();
}

json Completion::envelope(json choices, bool with_usage) const {
  const char* chat_object = request_.stream ? "chat.completion.chunk" : "chat.completion";
  json reply = {{"created", created_}, {"model", model_}, {"usage", nullptr}};
  if (request_.protocol == Protocol::kTokens) {
    reply["request_id"] = id_;
  } else {
    reply["id"] = id_;
    reply["object"] = request_.protocol == Protocol::kChat ? chat_object : "text_completion";
  }
  reply["choices"] = std::move(choices);
  if (request_.protocol != Protocol::kText && request_.return_token_ids && !reported_)
    reply["prompt_token_ids"] = request_.prompts.front();
  if (request_.protocol != Protocol::kText && request_.job.scored_from) reply["prompt_logprobs"] = scored_prompt(0);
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
