#include "noria/net/model_list.h"

#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::net {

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
    } else if (!model.is_adapter) {
      model.version = 0;
    }
    models.push_back(std::move(model));
  }
  return models;
} catch (const std::exception& error) {
  throw BadInput("the answer to /v1/models is not a list of models: {}", error.what());
}

}  // namespace noria::net
