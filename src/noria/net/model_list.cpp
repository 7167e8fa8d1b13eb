#include "noria/net/model_list.h"

#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/base/numbers.h"
#include "noria/net/api.h"

namespace noria::net {
namespace {

// A bucket names a version v<NUMBER>-<12 hex digits>, and a stock vLLM that was given it by path lists nothing else.
std::optional<Version> version_in_name(std::string_view name) {
  constexpr std::size_t kHashDigits = 12;
  const std::size_t dash = name.find('-');
  if (!name.starts_with('v') || dash == std::string_view::npos || name.size() != dash + 1 + kHashDigits ||
      name.find_first_not_of("0123456789abcdef", dash + 1) != std::string_view::npos) {
    return std::nullopt;
  }
  return parse_whole<Version>(name.substr(1, dash - 1));
}

}  // namespace

std::vector<ListedModel> parse_model_list(std::string_view body) try {
  using nlohmann::json;
  const json list = parse_json_object(body);
  std::vector<ListedModel> models;
  for (const json& entry : list.at("data").get_ref<const json::array_t&>()) {
    ListedModel model{.name = entry.at("id").get<std::string>(),
                      .is_adapter = !entry.value("parent", json()).is_null(),
                      .on_every_replica = entry.value("replicas", 0) >= list.value("replicas", 0),
                      .json = dump_json(entry)};
    if (const json version = entry.value("version", json()); !version.is_null()) {
      model.version = version.get<Version>();
    } else {
      model.version = model.is_adapter ? version_in_name(model.name) : 0;
    }
    models.push_back(std::move(model));
  }
  return models;
} catch (const std::exception& error) {
  throw BadInput("the answer to /v1/models is not a list of models: {}", error.what());
}

}  // namespace noria::net
