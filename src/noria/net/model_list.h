#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "noria/base/types.h"

namespace noria::net {

// In a request, the newest version that is served, unless a model has this name. It is not listed.
inline constexpr std::string_view kLatestModel = "latest";

// An entry of GET /v1/models.
struct ListedModel {
  std::string name{};
  bool is_adapter = false;
  // A base model that states none is at version 0. An adapter has none unless its name is a bucket's.
  std::optional<Version> version{};
  bool on_every_replica = true;  // Only a router's list can say otherwise.
  std::string json{};            // The entry as it came.
};

// Throws BadInput if the body is not such a list.
std::vector<ListedModel> parse_model_list(std::string_view body);

}  // namespace noria::net
