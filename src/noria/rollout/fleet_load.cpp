#include "noria/rollout/fleet_load.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::rollout {

std::vector<ReplicaLoad> parse_upstreams(std::string_view body) {
  nlohmann::json answer = net::parse_json_object(body);
  if (!answer["upstreams"].is_array()) throw BadInput("the answer lists no upstreams");
  std::vector<ReplicaLoad> replicas;
  for (nlohmann::json& entry : answer["upstreams"]) {
    if (!entry.is_object() || !entry["url"].is_string() || entry["state"] != "up") continue;
    const auto figure = [&](const char* name) {
      return entry[name].is_number() && entry[name] >= 0 ? entry[name].get<double>() : NAN;
    };
    replicas.push_back({.url = entry["url"],
                        .inflight = figure("inflight"),
                        .running = figure("running"),
                        .waiting = figure("waiting"),
                        .kv_cache_usage = figure("kv_cache_usage"),
                        .version = figure("version"),
                        .prefix_cache_hits = figure("prefix_cache_hits"),
                        .prefix_cache_queries = figure("prefix_cache_queries"),
                        .generated_tokens = figure("generated_tokens"),
                        .sync_pause_s = figure("sync_pause_s")});
  }
  return replicas;
}

FleetLoad FleetLoad::of(std::span<const ReplicaLoad> replicas) {
  const auto mean = [&](double ReplicaLoad::* figure) {
    Tally tally;
    for (const ReplicaLoad& replica : replicas) tally.add(replica.*figure);
    return tally.mean();
  };
  const auto count = static_cast<int>(replicas.size());
  std::vector<double> queues;
  for (const ReplicaLoad& replica : replicas) {
    if (!std::isnan(replica.waiting)) queues.push_back(replica.waiting);
  }
  std::ranges::sort(queues);
  return {count, count * mean(&ReplicaLoad::running), count * mean(&ReplicaLoad::waiting),
          mean(&ReplicaLoad::kv_cache_usage), queues.empty() ? NAN : count * queues[queues.size() / 10]};
}

void ReplicaMetrics::observe(std::span<const ReplicaLoad> replicas, Seconds now) {
  const auto gauge = [&](const std::string& name, double value) { gauges_[name].add(newest_[name] = value); };
  // A counter that fell has started again, and says nothing about this interval.
  const auto ratio = [&](const std::string& name, double above, double below) {
    if (!(above >= 0 && below > 0)) return;
    ratios_[name].first += above;
    ratios_[name].second += below;
  };
  const FleetLoad fleet = FleetLoad::of(replicas);
  newest_ = {{"replicas/up", fleet.replicas}};
  gauge("rollout/vllm_running_requests", fleet.running);
  gauge("rollout/vllm_queued_requests", fleet.waiting);
  gauge("rollout/kv_cache_usage", fleet.kv_cache_usage);
  for (const ReplicaLoad& replica : replicas) {
    Known& known = known_.try_emplace(replica.url, Known{.number = known_.size()}).first->second;
    const std::string prefix = fmt::format("replicas/{}/", known.number);
    newest_[prefix + "version"] = replica.version;
    gauge(prefix + "inflight", replica.inflight);
    gauge(prefix + "running", replica.running);
    gauge(prefix + "waiting", replica.waiting);
    gauge(prefix + "kv_cache_usage", replica.kv_cache_usage);

    const ReplicaLoad last = std::exchange(known.last, replica);
    const Seconds elapsed = now - std::exchange(known.seen_at, now);
    ratio(prefix + "generated_tok_s", replica.generated_tokens - last.generated_tokens, elapsed.count());
    ratio(prefix + "prefix_cache_hit_frac", replica.prefix_cache_hits - last.prefix_cache_hits,
          replica.prefix_cache_queries - last.prefix_cache_queries);
    if (const double pause = replica.sync_pause_s - last.sync_pause_s; pause >= 0) pauses_[known.number] += pause;
  }
}

metrics::Record ReplicaMetrics::take() {
  metrics::Record record = newest_;
  for (const auto& [name, tally] : std::exchange(gauges_, {})) record[name] = tally.mean();
  for (const auto& [name, sums] : std::exchange(ratios_, {})) record[name] = sums.first / sums.second;
  Tally pause;
  for (const auto& [number, seconds] : std::exchange(pauses_, {})) pause.add(seconds);
  record["sync/pause_s"] = pause.max();
  std::erase_if(record, [](const auto& entry) { return std::isnan(entry.second); });
  return record;
}

}  // namespace noria::rollout
