#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "noria/base/error.h"

namespace noria::serve {

// A field of a request's body. Null counts as absent. Throws BadInput for the wrong type.
template <class T>
std::optional<T> field(const nlohmann::json& body, const char* name) {
  if (!body.contains(name) || body[name].is_null()) return std::nullopt;
  const nlohmann::json& value = body[name];
  const auto [valid, expected] = std::is_same_v<T, bool>       ? std::pair(value.is_boolean(), "true or false")
                                 : std::is_integral_v<T>       ? std::pair(value.is_number_integer(), "an integer")
                                 : std::is_floating_point_v<T> ? std::pair(value.is_number(), "a number")
                                                               : std::pair(value.is_string(), "a string");
  if (!valid) throw BadInput("{} must be {}", name, expected);
  return value.get<T>();
}

}  // namespace noria::serve
