#include "noria/router/forwarder.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "noria/net/api.h"

namespace noria::router {
namespace {

net::Headers naming_upstream(net::Headers headers, std::size_t replica) {
  headers.emplace("x-proxy-upstream", std::to_string(replica));
  return headers;
}

}  // namespace

struct Forwarder::Job {
  net::Request request;
  std::optional<RoutingKey> key;
  net::Responder responder;

  Fleet::Replicas tried{};  // The last is the current one.
  std::optional<net::Client::CallId> call{};
  Balancer::Ticket ticket{};
  bool refreshed = false;
  bool streaming = false;
  std::optional<net::Response> last_refusal{};
};

Forwarder::Forwarder(net::Client& client, Fleet& fleet, const Options& options)
    : client_(client),
      fleet_(fleet),
      options_(options),
      balancer_(options.upstreams.size(), options.imbalance, options.max_tracked_prompts) {}

void Forwarder::forward(net::Request request, std::optional<RoutingKey> key, const net::Responder& responder) {
  const auto job =
      std::make_shared<Job>(Job{.request = std::move(request), .key = std::move(key), .responder = responder});
  responder.on_disconnect([this, weak = std::weak_ptr(job)] {
    const auto open = weak.lock();
    if (!open || !open->call) return;
    client_.cancel(*open->call);
    release(*open);
  });
  attempt(job);
}

void Forwarder::attempt(const std::shared_ptr<Job>& job) {
  if (job->responder.disconnected()) return;
  Fleet::Replicas candidates = job->key ? fleet_.serving(job->key->model, job->key->min_version) : fleet_.up();
  std::erase_if(candidates, [&](std::size_t replica) { return std::ranges::count(job->tried, replica) > 0; });
  if (candidates.empty()) {
    if (std::exchange(job->refreshed, true)) return job->responder.send(refusal(*job));
    return fleet_.refresh([this, job] { attempt(job); });
  }

  if (job->key) job->ticket = balancer_.acquire(*job->key, candidates);
  const std::size_t replica = job->key ? job->ticket.replica : candidates[unkeyed_requests_++ % candidates.size()];
  job->tried.push_back(replica);
  job->call = client_.send(
      fleet_.url(replica), job->request, options_.request_timeout,
      [this, job](net::Reply reply) { settle(job, std::move(reply)); },
      [job, replica](const net::Response& head, std::string piece) {
        if (!std::exchange(job->streaming, true))
          job->responder.begin_stream(head.status, naming_upstream(head.headers, replica));
        job->responder.write(std::move(piece));
      });
}

void Forwarder::settle(const std::shared_ptr<Job>& job, net::Reply reply) {
  release(*job);
  const std::size_t replica = job->tried.back();
  if (reply.failure.empty()) {
    if (job->streaming) return job->responder.end_stream();
    reply.response.headers = naming_upstream(std::move(reply.response.headers), replica);
    // The replica has dropped the model since the last poll, or is full. Another may do better.
    if (reply.response.status != 404 && reply.response.status != 503)
      return job->responder.send(std::move(reply.response));
    job->last_refusal = std::move(reply.response);
    return attempt(job);
  }
  if (reply.timed_out) return job->responder.send(net::error_response(504, reply.failure));
  fleet_.mark_down(replica, reply.failure);
  job->last_refusal = net::error_response(503, reply.failure);
  // On a stream that has begun, send() cuts the connection.
  job->streaming ? job->responder.send(*job->last_refusal) : attempt(job);
}

void Forwarder::release(Job& job) {
  job.call.reset();
  if (job.key) balancer_.release(job.ticket);
}

net::Response Forwarder::refusal(const Job& job) const {
  if (fleet_.up().empty()) return fleet_.unavailable();
  if (job.last_refusal) return *job.last_refusal;
  const RoutingKey& key = *job.key;
  if (fleet_.lost(key.model, key.min_version)) return fleet_.unavailable();
  if (fleet_.serving(key.model, 0).empty()) return net::unknown_model_response(key.model);
  return net::error_response(404, fmt::format("No replica has reached version {} of the model.", key.min_version), {},
                             "min_version");
}

net::Response Forwarder::stats() const {
  auto upstreams = nlohmann::json::array();
  for (const Balancer::Load& load : balancer_.loads()) {
    upstreams.push_back(
        {{"url", fleet_.url(upstreams.size()).str()}, {"inflight", load.inflight}, {"routed", load.routed}});
  }
  const auto [affinity, spilled, unmatched] = balancer_.counts();
  const nlohmann::json router{{"routed", affinity + spilled + unmatched},
                              {"affinity", affinity},
                              {"spilled", spilled},
                              {"unmatched", unmatched},
                              {"tracked_blocks", balancer_.tracked_prompts()}};
  return net::json_response(net::dump_json({{"upstreams", upstreams}, {"router", router}}));
}

}  // namespace noria::router
