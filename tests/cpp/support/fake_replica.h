#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "noria/base/types.h"
#include "noria/net/api.h"
#include "noria/net/server.h"

namespace noria::testing {

// A loopback server that speaks the replica's protocol and can be made to misbehave. Its base model is "base".
// Every completion is {7, 7, V}, where V is the version that served it.
class FakeReplica {
 public:
  using json = nlohmann::json;
  // Sees each request but a router's probes first, on the server's thread. True means that it took the request.
  using Fault = std::function<bool(const net::Request&, const net::Responder&)>;

  FakeReplica() { start(); }

  const std::string& url() const { return url_; }
  void kill() { server_.reset(); }
  void start() {
    server_.emplace(
        loop_, net::ServerOptions{.port = port_},
        [this](const net::Request& request, const net::Responder& responder) { handle(request, responder); });
    port_ = server_->port();
    url_ = server_->url();
  }

  // As a new process: without its adapters, and with no memory of requests.
  void restart() {
    loop_.run([&] {
      kill();
      std::erase_if(models_, [](const auto& model) { return model.first != "base"; });
      paths_.clear();
      received_.clear();
      start();
    });
  }

  // Answers nothing more, probes included, like a machine that has lost power.
  void fall_silent() {
    loop_.run([&] { silent_ = true; });
  }
  void set_health(int status) {
    loop_.run([&] { health_ = status; });
  }
  void set_metrics(const std::string& text) {
    loop_.run([&] { metrics_ = text; });
  }

  // Without a version, it is listed as vLLM lists it.
  void serve(const std::string& name, std::optional<Version> version) {
    loop_.run([&] { models_[name] = version; });
  }
  void drop(const std::string& name) {
    loop_.run([&] { models_.erase(name); });
  }
  void inject(Fault fault) {
    loop_.run([&] { fault_ = std::move(fault); });
  }

  // Keeps a request unanswered. For a Fault.
  bool hold(const net::Responder& responder) {
    held_.push_back(responder);
    return true;
  }
  void hold_all() {
    inject([this](const net::Request&, const net::Responder& responder) { return hold(responder); });
  }

  bool has(const std::string& name) {
    return read([&] { return models_.contains(name); });
  }
  std::vector<net::Responder> held() {
    return read([&] { return held_; });
  }
  std::ptrdiff_t cancelled() { return std::ranges::count_if(held(), &net::Responder::disconnected); }
  std::vector<net::Request> received(const std::string& path) {
    return read([&] { return received_[path]; });
  }

  std::vector<std::string> paths() {
    return read([&] { return paths_; });
  }

  static json completion(const json& prompt, Version version) {
    const json choice{{"token_ids", {7, 7, version}},
                      {"prompt_token_ids", prompt},
                      {"token_versions", {version, version, version}},
                      {"logprobs", {{"token_logprobs", {-0.5, -1, -2}}}},
                      {"finish_reason", "stop"}};
    return {{"choices", json::array({choice})}};
  }

 private:
  template <class Read>
  std::invoke_result_t<Read> read(Read value) {
    std::invoke_result_t<Read> result{};
    loop_.run([&] { result = value(); });
    return result;
  }

  void handle(const net::Request& request, const net::Responder& responder) {
    if (silent_) return static_cast<void>(hold(responder));
    if (request.path == "/v1/models") return responder.send(list());
    if (request.path == "/proxy/upstreams") return responder.send(net::error_response(404, "not a router"));
    if (request.path == "/health") return responder.send({.status = health_});
    if (request.path == "/metrics") return responder.send(net::text_response(metrics_));
    received_[request.path].push_back(request);
    paths_.push_back(request.path);
    if (fault_ && fault_(request, responder)) return;
    responder.send(request.body.empty() ? net::text_response(request.path)
                                        : answer(request.path, json::parse(request.body)));
  }

  net::Response list() const {
    json data = json::array();
    for (const auto& [name, version] : models_) {
      json entry{{"id", name}, {"parent", name == "base" ? json() : json("base")}};
      if (version) entry["version"] = *version;
      if (roots_.contains(name)) entry["root"] = roots_.at(name);
      data.insert(name == "base" ? data.begin() : data.end(), entry);
    }
    return net::json_response(json{{"data", data}}.dump());
  }

  net::Response answer(const std::string& path, const json& body) {
    if (path == "/v1/load_lora_adapter") {
      models_[body["lora_name"]] = std::nullopt;
      roots_[body["lora_name"]] = body.value("lora_path", json());
      return net::text_response("loaded");
    }
    if (path == "/v1/unload_lora_adapter") {
      return models_.erase(body["lora_name"]) > 0 ? net::text_response("removed")
                                                  : net::error_response(404, "not here");
    }
    const std::string name = body.value("model", "base");
    const Version min_version = body.value("min_version", 0);
    const auto model = models_.find(name);
    if (model == models_.end() || model->second.value_or(min_version) < min_version)
      return net::unknown_model_response(name);
    return net::json_response(completion(body.value("prompt", json()), model->second.value_or(0)).dump());
  }

  std::map<std::string, std::optional<Version>> models_{{"base", 0}};
  std::map<std::string, json> roots_;
  Fault fault_;
  std::vector<net::Responder> held_;
  std::map<std::string, std::vector<net::Request>> received_;
  std::vector<std::string> paths_;
  bool silent_ = false;
  int health_ = 200;
  std::string metrics_;
  int port_ = 0;
  std::string url_;
  net::EventLoop loop_;
  std::optional<net::Server> server_;
};

}  // namespace noria::testing
