#include "noria/rollout/completion.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "noria/net/api.h"

namespace noria::rollout {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;
using Kind = Outcome::Kind;

const Task kTask{.key = {0, 1}, .prompt = {9, {4, 5}}, .temperature = 0.5, .max_tokens = 2};

Outcome read_patched(const char* patch) {
  json choice = json::parse(R"({"token_ids": [1, 2], "prompt_token_ids": [4, 5], "token_versions": [3, 4],
                               "logprobs": {"token_logprobs": [-1, -0.5]}, "finish_reason": "length"})");
  choice.merge_patch(json::parse(patch));
  return read_completion({.response = net::json_response(json{{"choices", {choice}}}.dump())}, kTask, 3, 4);
}

json request(const Task& task, std::int64_t seed = 0) {
  return json::parse(completion_request(task, {"v3", 3}, {.stop_token_ids = {2}, .seed = seed}).body);
}

TEST(Completion, EverySamplingFieldIsExplicit) {
  json body = request(kTask);
  body.erase("seed");
  EXPECT_EQ(body, json::parse(R"({"model": "v3", "min_version": 3, "prompt": [4, 5], "max_tokens": 2, "n": 1,
      "temperature": 0.5, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "stop_token_ids": [2],
      "presence_penalty": 0, "frequency_penalty": 0, "stop": [], "logprobs": 0, "return_token_ids": true})"));
}

TEST(Completion, TheSeedFollowsRunPromptAndIndexAlone) {
  const json seed = request(kTask)["seed"];
  EXPECT_EQ(request({.key = {7, 1}, .prompt = {9, {}}})["seed"], seed);
  EXPECT_NE(request({.key = {0, 2}, .prompt = {9, {}}})["seed"], seed);
  EXPECT_NE(request({.key = {0, 1}, .prompt = {8, {}}})["seed"], seed);
  EXPECT_NE(request(kTask, 1)["seed"], seed);
}

TEST(Completion, KeepsWhatWasSampled) {
  const Outcome outcome = read_patched("{}");
  EXPECT_EQ(outcome.kind, Kind::kComplete);
  EXPECT_THAT(outcome.sample.tokens, ElementsAre(1, 2));
  EXPECT_THAT(outcome.sample.logprobs, ElementsAre(-1, -0.5));
  EXPECT_THAT(outcome.sample.versions, ElementsAre(3, 4));
  EXPECT_TRUE(outcome.sample.truncated);
  EXPECT_THAT(read_patched(R"({"token_versions": null})").sample.versions, ElementsAre(3, 3));
}

TEST(Completion, AnInconsistentReplyIsAFailure) {
  for (const char* patch :
       {R"({"finish_reason": "abort"})", R"({"finish_reason": null})", R"({"token_ids": null})",
        R"({"token_ids": [1]})", R"({"token_ids": [1, -2]})", R"({"token_ids": [1, 2.5]})",
        R"({"token_ids": [1, 4294967297]})", R"({"logprobs": null})", R"({"logprobs": 1})",
        R"({"logprobs": {"token_logprobs": [-1]}})", R"({"logprobs": {"token_logprobs": [-1, null]}})",
        R"({"logprobs": {"token_logprobs": [-1, 12.5]}})", R"({"prompt_token_ids": [4]})", R"({"token_versions": [3]})",
        R"({"token_versions": [2, 3]})", R"({"token_versions": [4, 5]})",
        R"({"token_ids": [], "token_versions": [], "logprobs": {"token_logprobs": []}})",
        R"({"token_ids": [1, 1, 1], "token_versions": null, "logprobs": {"token_logprobs": [0, 0, 0]}})"}) {
    EXPECT_EQ(read_patched(patch).kind, Kind::kFailed) << patch;
  }
  for (const char* body : {"", "{}", R"({"choices": []})", R"({"choices": [1]})"}) {
    EXPECT_EQ(read_completion({.response = net::json_response(body)}, kTask, 0, 0).kind, Kind::kFailed) << body;
  }
}

const Task kReplayed{
    .prompt = {9, {4, 5}}, .max_tokens = 2, .needs_candidates = true, .route_width = 2, .routes_from = 1};

// As vLLM answers on /inference/v1/generate, and with the routes 1, 2, 3 and 300.
Outcome read_replayed(const char* patch) {
  json choice = json::parse(R"({"token_ids": [1, 2], "finish_reason": "stop", "sampling_mask": [[7, 1], [2]],
      "logprobs": {"content": [{"token_id": 1, "logprob": -1}, {"token_id": 2, "logprob": 0}]},
      "routes": "AQACAAMALAE="})");
  choice.merge_patch(json::parse(patch));
  const json body{{"choices", {choice}}, {"prompt_token_ids", {4, 5}}};
  return read_completion({.response = net::json_response(body.dump())}, kReplayed, 0, 0);
}

TEST(Completion, TruncationAlwaysBoundsTheCandidates) {
  const net::Request sent = completion_request(kReplayed, {"v3", 3}, {.top_p = 0.5});
  EXPECT_EQ(sent.path, "/inference/v1/generate");
  json body = json::parse(sent.body);
  body["sampling_params"].erase("seed");
  EXPECT_EQ(body, json::parse(R"({"model": "v3", "min_version": 3, "token_ids": [4, 5], "return_token_ids": true,
      "routes_from": 1, "sampling_params": {"max_tokens": 2, "n": 1, "temperature": 1, "top_p": 0.5, "top_k": 1024,
      "min_p": 0, "repetition_penalty": 1, "stop_token_ids": [], "presence_penalty": 0, "frequency_penalty": 0,
      "stop": [], "logprobs": 0}})"));
  const json greedy = json::parse(completion_request({.temperature = 0}, {}, {.top_k = 20}).body);
  EXPECT_EQ(greedy["temperature"], 1);
  EXPECT_EQ(greedy["top_k"], 1);
}

TEST(Completion, KeepsCandidatesAndRoutes) {
  const Sample sample = read_replayed("{}").sample;
  EXPECT_THAT(sample.logprobs, ElementsAre(-1, 0));
  EXPECT_THAT(sample.candidates, ElementsAre(Tokens{1, 7}, Tokens{2}));
  EXPECT_THAT(sample.routes.experts, ElementsAre(1, 2, 3, 300));
  const Outcome without = read_replayed(R"({"routes": null})");
  EXPECT_EQ(without.kind, Kind::kComplete);
  EXPECT_EQ(without.sample.routes.tokens(), 0);
}

TEST(Completion, InconsistentCandidatesOrRoutesAreAFailure) {
  for (const char* patch :
       {R"({"sampling_mask": null})", R"({"sampling_mask": [[1]]})", R"({"sampling_mask": [[1], []]})",
        R"({"sampling_mask": [[1], [3]]})", R"({"sampling_mask": [[1, 7, 1], [2]]})", R"({"sampling_mask": [1, 2]})",
        R"({"sampling_mask": [[1, -1], [2]]})", R"({"logprobs": {"content": [{"logprob": -1}]}})", R"({"routes": 1})",
        R"({"routes": ""})", R"({"routes": "AQACAA=="})", R"({"routes": "AQACAAMALAEBAAIA"})",
        R"({"routes": "AQACAAMAL!E="})", R"({"routes": "AQAC=AMALAE="})", R"({"routes": "AQACAAMA/v8="})"}) {
    EXPECT_EQ(read_replayed(patch).kind, Kind::kFailed) << patch;
  }
}

TEST(Completion, AnAnswerThatTheServerCutShortEndsTheRun) {
  json patch = json::parse(R"({"token_ids": [1], "token_versions": [3], "logprobs": {"token_logprobs": [-1]}})");
  const Outcome cut = read_patched(patch.dump().c_str());
  EXPECT_EQ(cut.kind, Kind::kRefused);
  EXPECT_THAT(cut.cause, ::testing::HasSubstr("cut the answer at 1 of 2 tokens"));
  patch["finish_reason"] = "stop";
  EXPECT_EQ(read_patched(patch.dump().c_str()).kind, Kind::kComplete);
}

TEST(Completion, OnlyAWrongRequestIsFinal) {
  const auto kind = [](int status) {
    return read_completion({.response = net::error_response(status, "")}, kTask, 0, 0).kind;
  };
  for (const int status : {400, 401, 413}) EXPECT_EQ(kind(status), Kind::kRefused);
  for (const int status : {404, 429, 500, 503}) EXPECT_EQ(kind(status), Kind::kFailed);
}

}  // namespace
}  // namespace noria::rollout
