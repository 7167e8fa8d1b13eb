#include "noria/router/fleet.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::router {

bool Fleet::Replica::has(const std::string& model, Version min_version) const {
  return std::ranges::any_of(models, [&](const net::ListedModel& listed) {
    // The name of an adapter without a version already says which weights it is.
    return (model.empty() ? !listed.is_adapter : listed.name == model) &&
           listed.version.value_or(min_version) >= min_version;
  });
}

Fleet::Fleet(net::EventLoop& loop, net::Client& client, const Options& options)
    : loop_(loop), client_(client), options_(options) {
  for (const std::string& upstream : options.upstreams) {
    net::Url url = net::Url::parse(upstream);
    if (std::ranges::any_of(replicas_, [&](const Replica& other) { return other.url.str() == url.str(); })) {
      throw BadInput("the upstream {} is given twice", url.str());
    }
    replicas_.push_back({.url = std::move(url)});
  }
}

void Fleet::poll() {
  for (std::size_t i = 0; i < replicas_.size(); ++i) probe(i);
  loop_.after(options_.poll_interval, [this] { poll(); });
}

void Fleet::refresh(std::function<void()> then) {
  const auto waiter = std::make_shared<Waiter>(Waiter{.probes_left = 0, .then = std::move(then)});
  const bool none_up = up().empty();
  for (std::size_t i = 0; i < replicas_.size(); ++i) {
    if (replicas_[i].silent && !none_up) continue;
    ++waiter->probes_left;
    replicas_[i].for_next_probe.push_back(waiter);
    probe(i);
  }
}

void Fleet::probe(std::size_t i) {
  if (std::exchange(replicas_[i].probing, true)) return;
  client_.send(url(i), {.path = "/v1/models"}, options_.probe_timeout,
               [this, i, waiters = std::exchange(replicas_[i].for_next_probe, {})](const net::Reply& reply) {
                 record(i, reply);
                 replicas_[i].probing = false;
                 if (!replicas_[i].for_next_probe.empty()) probe(i);
                 for (const auto& waiter : waiters) {
                   if (--waiter->probes_left == 0) waiter->then();
                 }
               });
}

void Fleet::record(std::size_t i, const net::Reply& reply) {
  Replica& replica = replicas_[i];
  replica.silent = reply.timed_out;
  if (!reply.failure.empty()) return mark_down(i, reply.failure);
  try {
    if (!reply.ok()) throw Retryable("{}", net::describe_failure(reply));
    replica.models = net::parse_model_list(reply.response.body);
  } catch (const Error& error) {
    return mark_down(i, fmt::format("{}: {}", url(i).str(), error.what()));
  }
  if (replica.probed && !replica.down_because.empty()) spdlog::info("replica {} is up", url(i).str());
  replica.down_because.clear();
  replica.probed = true;
}

void Fleet::mark_down(std::size_t i, std::string cause) {
  Replica& replica = replicas_[i];
  if (!replica.probed || replica.down_because.empty()) spdlog::warn("skipping a replica: {}", cause);
  replica.down_because = std::move(cause);
  replica.probed = true;
}

Fleet::Replicas Fleet::up() const {
  Replicas found;
  for (std::size_t i = 0; i < replicas_.size(); ++i) {
    if (replicas_[i].down_because.empty()) found.push_back(i);
  }
  return found;
}

Fleet::Replicas Fleet::serving(const std::string& model, Version min_version) const {
  Replicas found = up();
  std::erase_if(found, [&](std::size_t i) { return !replicas_[i].has(model, min_version); });
  return found;
}

bool Fleet::lost(const std::string& model, Version min_version) const {
  return std::ranges::any_of(replicas_, [&](const Replica& replica) {
    return !replica.down_because.empty() && replica.has(model, min_version);
  });
}

net::Response Fleet::unavailable() const {
  std::vector<std::string_view> causes;
  for (const Replica& replica : replicas_) {
    if (!replica.down_because.empty()) causes.push_back(replica.down_because);
  }
  return net::error_response(
      503, fmt::format("{} of {} replicas are down: {}", causes.size(), replicas_.size(), fmt::join(causes, "; ")));
}

net::Response Fleet::model_list() const {
  const Replicas live = up();
  if (live.empty()) return unavailable();

  struct Merged {
    const net::ListedModel* newest;
    int replicas;
  };
  std::vector<Merged> merged;
  std::unordered_map<std::string_view, std::size_t> places;
  for (const std::size_t i : live) {
    for (const net::ListedModel& model : replicas_[i].models) {
      const auto [place, is_new] = places.emplace(model.name, merged.size());
      if (is_new) merged.push_back({&model, 0});
      Merged& entry = merged[place->second];
      if (model.version > entry.newest->version) entry = {&model, 0};
      if (model.version == entry.newest->version) ++entry.replicas;
    }
  }
  auto data = nlohmann::json::array();
  for (const Merged& entry : merged) {
    data.push_back(nlohmann::json::parse(entry.newest->json));
    data.back()["replicas"] = entry.replicas;
  }
  return net::json_response(net::dump_json({{"object", "list"}, {"data", data}, {"replicas", live.size()}}));
}

}  // namespace noria::router
