#include "noria/router/reports.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "noria/net/api.h"
#include "noria/net/prometheus.h"
#include "noria/router/broadcast.h"
#include "noria/router/exposition.h"

namespace noria::router {
namespace {

using nlohmann::json;

constexpr Seconds kMaxFigureAge{0.5};

// A replica has a sample for each of its engines.
std::optional<double> total(std::string_view text, std::string_view name) {
  const std::vector<double> values = read_samples(text, name);
  return values.empty() ? std::nullopt : std::optional(std::reduce(values.begin(), values.end()));
}

std::optional<double> cache_usage(std::string_view text) {
  const std::vector<double> values = read_samples(text, "vllm:kv_cache_usage_perc");
  return values.empty() ? std::nullopt : std::optional(std::ranges::max(values));
}

json real(std::optional<double> value) { return value ? json(*value) : json(); }

json count(std::optional<double> value) {
  return value ? json(static_cast<std::int64_t>(std::clamp(*value, 0.0, 1e18))) : json();
}

bool in_service(const Replica& replica) { return replica.trouble(monotonic_now()).empty(); }

}  // namespace

net::Response Reports::model_list() const {
  const Fleet::Members live = fleet_.up();
  if (live.empty()) return fleet_.unavailable();

  struct Merged {
    const net::ListedModel* newest;
    int replicas;
  };
  std::vector<Merged> merged;
  std::unordered_map<std::string_view, std::size_t> places;
  for (const Fleet::Member& replica : live) {
    for (const net::ListedModel& model : replica->models) {
      if (fleet_.intent().changing(model.name)) continue;
      const auto [place, is_new] = places.emplace(model.name, merged.size());
      if (is_new) merged.push_back({&model, 0});
      Merged& entry = merged[place->second];
      if (model.version > entry.newest->version) entry = {&model, 0};
      if (model.version == entry.newest->version) ++entry.replicas;
    }
  }
  auto data = json::array();
  for (const Merged& entry : merged) {
    data.push_back(json::parse(entry.newest->json));
    data.back()["replicas"] = entry.replicas;
  }
  return net::json_response(net::dump_json({{"object", "list"}, {"data", data}, {"replicas", live.size()}}));
}

net::Response Reports::stats() const {
  const Balancer& balancer = forwarder_.balancer();
  auto upstreams = json::array();
  for (const Fleet::Member& replica : fleet_.members()) {
    const Balancer::Load& load = balancer.loads()[replica->index];
    upstreams.push_back({{"url", replica->url.str()}, {"inflight", load.inflight}, {"routed", load.routed}});
  }
  const auto [affinity, spilled, unmatched] = balancer.counts();
  const json router{{"routed", affinity + spilled + unmatched},
                    {"affinity", affinity},
                    {"spilled", spilled},
                    {"unmatched", unmatched},
                    {"tracked_blocks", balancer.tracked_prompts()}};
  return net::json_response(net::dump_json({{"upstreams", upstreams}, {"router", router}}));
}

void Reports::upstreams(const net::Responder& responder) {
  if (monotonic_now() - scraped_at_ < kMaxFigureAge) return responder.send(upstream_list());
  scrape([this, responder] { responder.send(upstream_list()); });
}

void Reports::metrics(const net::Responder& responder) {
  scrape([this, responder] { responder.send(exposition()); });
}

void Reports::scrape(std::function<void()> then) {
  waiting_.push_back(std::move(then));
  if (waiting_.size() > 1) return;
  Fleet::Members reachable = fleet_.members();
  std::erase_if(reachable, [](const Fleet::Member& replica) { return replica->health == Replica::Health::kDown; });
  gather(
      reachable,
      [this](const Fleet::Member& replica, net::Client::OnReply done) {
        fleet_.send(*replica, {.path = "/metrics"}, options_.probe_timeout, std::move(done));
      },
      [this](Answers answers) {
        texts_by_url_.clear();
        for (auto& [replica, reply] : answers) {
          if (reply.ok()) texts_by_url_[replica->url.str()] = std::move(reply.response.body);
        }
        scraped_at_ = monotonic_now();
        for (const auto& waiter : std::exchange(waiting_, {})) waiter();
      });
}

std::string_view Reports::scraped(const Replica& replica) const {
  const auto found = texts_by_url_.find(replica.url.str());
  return found == texts_by_url_.end() || replica.health == Replica::Health::kDown ? std::string_view() : found->second;
}

net::Response Reports::upstream_list() const {
  auto upstreams = json::array();
  for (const Fleet::Member& replica : fleet_.members()) {
    const Balancer::Load& load = forwarder_.balancer().loads()[replica->index];
    const std::string_view text = scraped(*replica);
    std::optional<Version> version;
    if (replica->health != Replica::Health::kDown) {
      for (const net::ListedModel& model : replica->models) version = std::max(version, model.version);
    }
    const char* const state = in_service(*replica) ? "up" : "down";
    upstreams.push_back({{"url", replica->url.str()},
                         {"state", replica->draining ? "draining" : state},
                         {"inflight", load.inflight},
                         {"routed", load.routed},
                         {"version", version ? json(*version) : json()},
                         {"running", count(total(text, "vllm:num_requests_running"))},
                         {"waiting", count(total(text, "vllm:num_requests_waiting"))},
                         {"kv_cache_usage", real(cache_usage(text))},
                         {"prefix_cache_hits", count(total(text, "vllm:prefix_cache_hits_total"))},
                         {"prefix_cache_queries", count(total(text, "vllm:prefix_cache_queries_total"))},
                         {"generated_tokens", count(total(text, "vllm:generation_tokens_total"))},
                         {"sync_pause_s", real(total(text, "noria:weight_pause_seconds_total"))}});
  }
  return net::json_response(net::dump_json({{"upstreams", upstreams}}));
}

net::Response Reports::exposition() const {
  Exposition out;
  const auto add = [&](const char* name, std::string_view help, auto value, std::string_view labels = {}) {
    out.add(std::string("noria:router_") + name, help, static_cast<double>(value), labels);
  };
  const Balancer& balancer = forwarder_.balancer();
  const auto [affinity, spilled, unmatched] = balancer.counts();
  for (const auto& [reason, value] : {std::pair{"affinity", affinity}, {"spilled", spilled}, {"unmatched", unmatched}})
    add("decisions_total", "Choices of a replica.", value, net::metric_label("reason", reason));
  for (const auto& [status, value] : forwarder_.counts().answers_by_status)
    add("answers_total", "Answers to forwarded requests.", value, net::metric_label("status", std::to_string(status)));
  add("retries_total", "Requests sent again after a replica failed them.", forwarder_.counts().retries);
  add("cancellations_total", "Requests whose client left.", forwarder_.counts().cancelled);
  add("held_requests", "Requests that wait in the router for a connection.", forwarder_.waiting());
  add("tracked_prompts", "Entries of the prefix index.", balancer.tracked_prompts());
  add("adapters", "Adapters loaded through the router.", fleet_.intent().adapters());
  add("paused", "1 while the fleet is paused.", fleet_.intent().paused());

  double running = 0;
  double waiting = 0;
  double fullest = 0;
  for (const Fleet::Member& replica : fleet_.members()) {
    const std::string label = net::metric_label("upstream", replica->url.str());
    const Balancer::Load& load = balancer.loads()[replica->index];
    add("upstream_up", "1 while the replica gets new requests.", in_service(*replica), label);
    add("upstream_inflight", "Requests open at the replica.", load.inflight, label);
    add("upstream_routed_total", "Requests sent to the replica.", load.routed, label);
    add("upstream_ejections_total", "Times the replica was ejected for failing requests.", replica->ejections, label);
    const std::string_view text = scraped(*replica);
    out.merge(text, label);
    running += total(text, "vllm:num_requests_running").value_or(0);
    waiting += total(text, "vllm:num_requests_waiting").value_or(0);
    fullest = std::max(fullest, cache_usage(text).value_or(0));
  }
  add("fleet_requests_running", "Requests that the replicas are running.", running);
  add("fleet_requests_waiting", "Requests in the replicas' queues.", waiting);
  add("fleet_kv_cache_usage_max", "The share in use of the fullest KV cache.", fullest);
  return net::metrics_response(out.str());
}

}  // namespace noria::router
