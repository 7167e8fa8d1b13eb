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

void check_nudge(const net::Request& request) {
  if (!net::parse_json_object(request.body)["version"].is_number_unsigned())
    throw BadInput("version must be an integer of at least 0");
}

net::Request unload_request(const std::string& adapter) {
  return net::json_request("/v1/unload_lora_adapter", net::dump_json({{"lora_name", adapter}}));
}

}  // namespace noria::router
