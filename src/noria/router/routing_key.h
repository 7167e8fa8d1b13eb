#pragma once

#include <string>

#include "noria/base/types.h"

namespace noria::router {

// What routing needs of a generating request.
struct RoutingKey {
  std::string model{};  // Empty for the base model.
  Version min_version = 0;
  std::string cache_salt{};
  std::string prompt{};  // Token ids, text or messages, as bytes in which a longer prompt extends a shorter one.
};

// Throws BadInput for a body that is not a JSON object, or a model or min_version of the wrong type. The replica checks
// the rest. The memory of `spare` may be used for the prompt.
RoutingKey parse_routing_key(const std::string& body, std::string spare = {});

}  // namespace noria::router
