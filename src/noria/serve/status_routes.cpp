#include <fmt/core.h>

#include <ctime>
#include <nlohmann/json.hpp>

#include "noria/net/api.h"
#include "noria/net/prometheus.h"
#include "noria/serve/routes.h"

namespace noria::serve {
namespace {

using nlohmann::json;

void send(const net::Responder& responder, const json& body) {
  responder.send(net::json_response(net::dump_json(body)));
}

json model_card(const std::string& id, const std::string& root, json parent, json max_model_len,
                std::optional<Version> version) {
  static const std::int64_t started = std::time(nullptr);
  json card = {{"id", id},     {"object", "model"},          {"created", started}, {"owned_by", "noria"},
               {"root", root}, {"permission", json::array()}};
  card["parent"] = std::move(parent);
  card["max_model_len"] = std::move(max_model_len);
  if (version) card["version"] = *version;
  return card;
}

}  // namespace

void health(const Parts& /*parts*/, const net::Request& /*request*/, const net::Responder& responder) {
  responder.send({});
}

void is_paused(const Parts& parts, const net::Request& /*request*/, const net::Responder& responder) {
  send(responder, {{"is_paused", parts.engine.stats().paused}});
}

void models(const Parts& parts, const net::Request& /*request*/, const net::Responder& responder) {
  const std::string& base = parts.options.served_model_name;
  json cards = json::array({model_card(base, base, nullptr, parts.limits.max_model_len, parts.engine.base_version())});
  for (const AdapterTable::Entry& entry : parts.adapters.entries()) {
    cards.push_back(
        model_card(entry.name, entry.path.empty() ? entry.name : entry.path, base, nullptr, entry.adapter.version));
  }
  send(responder, {{"object", "list"}, {"data", cards}});
}

void server_info(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  const Options& options = parts.options;
  const Capacity& capacity = parts.engine.capacity();
  const std::optional<std::string>& quantization = parts.card.quantization;
  const json config = {
      {"model_config",
       {{"model", options.served_model_name},
        {"dtype", parts.card.dtype},
        {"quantization", quantization ? json(*quantization) : json(nullptr)},
        {"max_model_len", parts.limits.max_model_len},
        {"logprobs_mode", "processed_logprobs"},
        {"return_sampling_mask", true}}},
      {"lora_config", {{"max_lora_rank", options.max_lora_rank}, {"max_loras", options.max_loras}}},
      {"parallel_config", {{"data_parallel_size", 1}, {"tensor_parallel_size", 1}, {"pipeline_parallel_size", 1}}},
      {"cache_config",
       {{"block_size", kBlockTokens},
        {"num_gpu_blocks", capacity.blocks},
        {"enable_prefix_caching", capacity.shares_prefixes}}},
      {"scheduler_config",
       {{"max_num_seqs", capacity.max_sequences}, {"max_num_batched_tokens", capacity.max_step_tokens}}},
  };
  const auto format = request.query.find("config_format");
  json info = {{"vllm_env", json::object()}, {"system_env", json::object()}, {"follower", nullptr}};
  info["engine"] = parts.card.engine;
  info["vllm_config"] =
      format != request.query.end() && format->second == "json" ? config : json(net::dump_json(config));
  if (parts.follower != nullptr) {
    const FollowerStatus status = parts.follower->status();
    info["follower"] = {{"version", status.version},   {"name", status.name},   {"newest", status.newest},
                        {"failures", status.failures}, {"error", status.error}, {"incompatible", status.incompatible}};
    if (status.weights_hash) info["follower"]["weights_hash"] = status.weights_hash->hex();
  }
  send(responder, info);
}

void metrics(const Parts& parts, const net::Request& /*request*/, const net::Responder& responder) {
  const Engine::Stats stats = parts.engine.stats();
  const std::string model = net::metric_label("model_name", parts.options.served_model_name);
  std::string text;
  const auto add = [&](std::string_view name, auto value) {
    text += net::metric_type_line(name) + fmt::format("{}{{engine=\"0\",{}}} {}\n", name, model, value);
  };
  add("vllm:num_requests_running", stats.running);
  add("vllm:num_requests_waiting", stats.waiting);
  add("vllm:kv_cache_usage_perc", stats.cache_usage);
  add("vllm:prefix_cache_queries_total", stats.prompt_tokens);
  add("vllm:prefix_cache_hits_total", stats.cached_tokens);
  add("vllm:num_preemptions_total", stats.preemptions);
  add("vllm:prompt_tokens_total", stats.prompt_tokens);
  add("vllm:generation_tokens_total", stats.generated_tokens);
  add("noria:weight_pause_seconds_total", stats.weight_pause_seconds);
  // TRL sizes its first number of open requests by this one.
  text += fmt::format("# TYPE {0} gauge\n{0}{{block_size=\"{1}\",engine=\"0\",kv_cache_size_tokens=\"{2}\"}} 1\n",
                      "vllm:cache_config_info", kBlockTokens, parts.engine.cache_tokens());
  responder.send(net::metrics_response(std::move(text)));
}

}  // namespace noria::serve
