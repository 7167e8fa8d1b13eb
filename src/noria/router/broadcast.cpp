#include "noria/router/broadcast.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::router {
namespace {

constexpr auto kSucceeded = [](const auto& answer) { return answer.reply.ok(); };
constexpr auto kNotFound = [](const auto& answer) { return answer.reply.response.status == 404; };

std::string adapter_name(const net::Request& request) {
  const nlohmann::json name = net::parse_json_object(request.body)["lora_name"];
  if (!name.is_string() || name.get_ref<const std::string&>().empty()) throw BadInput("'lora_name' must be provided.");
  return name.get<std::string>();
}

}  // namespace

void Broadcast::health(const net::Responder& responder) {
  with_live_replicas(responder, [this, responder](const Fleet::Replicas& replicas) {
    gather(replicas, {.path = "/health"}, options_.probe_timeout, [responder](const Answers& answers) {
      if (std::ranges::any_of(answers, kSucceeded)) return responder.send({});
      responder.send(
          net::error_response(503, "no replica is healthy: " + net::describe_failure(answers.front().reply)));
    });
  });
}

void Broadcast::to_all(const net::Request& request, const net::Responder& responder) {
  with_live_replicas(responder, [this, request, responder](const Fleet::Replicas& replicas) {
    gather(replicas, request, options_.control_timeout,
           [this, responder](const Answers& answers) { responder.send(verdict(answers)); });
  });
}

void Broadcast::load_adapter(const net::Request& request, const net::Responder& responder) {
  with_live_replicas(
      responder, [this, request, responder, name = adapter_name(request)](const Fleet::Replicas& replicas) {
        // Even with load_inplace: a swap that fails on one replica could not be undone on the others.
        if (!fleet_.serving(name, 0).empty()) {
          return responder.send(net::error_response(
              400, fmt::format("The lora adapter '{}' has already been loaded. Use a new name.", name),
              "InvalidUserInput"));
        }
        gather(replicas, request, options_.control_timeout, [this, request, responder, name](const Answers& answers) {
          net::Request unload = net::json_request("/v1/unload_lora_adapter", net::dump_json({{"lora_name", name}}));
          unload.headers = request.headers;
          finish_load(answers, unload, responder);
        });
      });
}

void Broadcast::finish_load(const Answers& answers, const net::Request& unload, const net::Responder& responder) {
  Fleet::Replicas to_undo;
  if (!std::ranges::all_of(answers, kSucceeded)) {
    for (const Answer& answer : answers) {
      // A replica that gave no answer may have loaded it all the same.
      if (answer.reply.ok() || !answer.reply.failure.empty()) to_undo.push_back(answer.replica);
    }
  }
  gather(to_undo, unload, options_.probe_timeout,
         [this, responder, response = verdict(answers)](const Answers& undone) {
           for (const Answer& answer : undone) {
             if (kSucceeded(answer) || kNotFound(answer)) continue;
             spdlog::warn("cannot roll an adapter back on {}: {}", fleet_.url(answer.replica).str(),
                          net::describe_failure(answer.reply));
           }
           fleet_.refresh([responder, response] { responder.send(response); });
         });
}

void Broadcast::unload_adapter(const net::Request& request, const net::Responder& responder) {
  with_live_replicas(responder, [this, request, responder](const Fleet::Replicas& replicas) {
    gather(replicas, request, options_.control_timeout, [this, responder](Answers answers) {
      if (!std::ranges::all_of(answers, kNotFound)) std::erase_if(answers, kNotFound);
      fleet_.refresh([responder, response = verdict(answers)] { responder.send(response); });
    });
  });
}

void Broadcast::with_live_replicas(const net::Responder& responder, std::function<void(const Fleet::Replicas&)> then) {
  fleet_.refresh([this, responder, then = std::move(then)] {
    const Fleet::Replicas replicas = fleet_.up();
    replicas.empty() ? responder.send(fleet_.unavailable()) : then(replicas);
  });
}

void Broadcast::gather(const Fleet::Replicas& replicas, const net::Request& request, Seconds timeout,
                       const OnAnswers& then) {
  if (replicas.empty()) return then({});
  const auto answers = std::make_shared<Answers>();
  for (const std::size_t replica : replicas) {
    client_.send(fleet_.url(replica), request, timeout,
                 [answers, replica, then, expected = replicas.size()](net::Reply reply) {
                   answers->push_back({replica, std::move(reply)});
                   if (answers->size() == expected) then(std::move(*answers));
                 });
  }
}

net::Response Broadcast::verdict(const Answers& answers) const {
  const auto failed = std::ranges::find_if_not(answers, kSucceeded);
  const auto& [replica, reply] = failed != answers.end() ? *failed : answers.front();
  if (!reply.failure.empty()) return net::error_response(reply.timed_out ? 504 : 502, reply.failure);
  net::Response response = reply.response;
  if (!reply.ok()) response.headers.emplace("x-proxy-upstream", std::to_string(replica));
  return response;
}

}  // namespace noria::router
