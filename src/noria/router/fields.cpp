#include "noria/router/fields.h"

#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::router {

std::string required_text(const net::Request& request, const char* name) {
  const nlohmann::json value = net::parse_json_object(request.body)[name];
  if (!value.is_string() || value.get_ref<const std::string&>().empty()) throw BadInput("'{}' must be provided.", name);
  return value.get<std::string>();
}

std::optional<Version> read_nudge(const net::Request& request) {
  nlohmann::json body = net::parse_json_object(request.body);
  if (!body["version"].is_number_unsigned()) throw BadInput("version must be an integer of at least 0");
  const nlohmann::json& least = body["min_version"];
  if (least.is_null()) return std::nullopt;
  if (!least.is_number_unsigned()) throw BadInput("min_version must be an integer of at least 0");
  return least.get<Version>();
}

std::optional<net::Request> load_request(const net::ListedModel& model) {
  if (!model.is_adapter) return std::nullopt;
  nlohmann::json entry = net::parse_json_object(model.json);
  if (!entry["root"].is_string() || !entry["version"].is_null()) return std::nullopt;
  return net::json_request("/v1/load_lora_adapter",
                           net::dump_json({{"lora_name", model.name}, {"lora_path", entry["root"]}}));
}

net::Request unload_request(const std::string& adapter) {
  return net::json_request("/v1/unload_lora_adapter", net::dump_json({{"lora_name", adapter}}));
}

}  // namespace noria::router
