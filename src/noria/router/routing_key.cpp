#include "noria/router/routing_key.h"

#include <simdjson.h>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::router {
namespace {

namespace dom = simdjson::dom;

void flatten(dom::element value, std::string& bytes) {
  std::int64_t number = 0;
  std::string_view text;
  dom::array array;
  dom::object object;
  if (value.get(number) == simdjson::SUCCESS) {
    const auto token = static_cast<Token>(number);
    bytes.append(reinterpret_cast<const char*>(&token), sizeof token);
  } else if (value.get(text) == simdjson::SUCCESS) {
    bytes += text;
  } else if (value.get(array) == simdjson::SUCCESS) {
    for (const dom::element item : array) flatten(item, bytes);
  } else if (value.get(object) == simdjson::SUCCESS) {
    for (const auto field : object) flatten(field.value, bytes);
    // A message that merely starts like another does not continue it.
    bytes += '\0';
  }
}

}  // namespace

RoutingKey parse_routing_key(const std::string& body) {
  dom::parser parser;
  dom::object request;
  auto error = parser.allocate(body.size(), net::kMaxJsonDepth + 1);
  if (error == simdjson::SUCCESS) error = parser.parse(body).get(request);
  if (error != simdjson::SUCCESS) throw BadInput("the body must be a JSON object: {}", simdjson::error_message(error));

  RoutingKey key;
  for (const auto [name, value] : request) {
    if (value.is_null()) continue;
    if (name == "model") {
      std::string_view model;
      if (value.get(model) != simdjson::SUCCESS) throw BadInput("model must be a string");
      key.model = model;
    } else if (name == "min_version") {
      if (value.get(key.min_version) != simdjson::SUCCESS || key.min_version < 0)
        throw BadInput("min_version must be an integer of at least 0");
    } else if (name == "prompt" || name == "messages" || name == "input") {
      flatten(value, key.prompt);
    }
  }
  return key;
}

}  // namespace noria::router
