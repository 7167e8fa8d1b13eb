#include "noria/router/routing_key.h"

#include <simdjson.h>

#include <algorithm>
#include <optional>

#include "noria/base/error.h"
#include "noria/net/api.h"

namespace noria::router {
namespace {

namespace dom = simdjson::dom;

// A parser keeps the memory of the largest body that it has read.
constexpr std::size_t kMaxBytesForSharedParser = 256 << 10;

void flatten(dom::element value, std::string& bytes) {
  std::int64_t number = 0;
  std::string_view text;
  dom::array array;
  dom::object object;
  if (value.get(number) == simdjson::SUCCESS) {
    bytes.append(std::to_string(number)).push_back(',');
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

RoutingKey parse_whole(const std::string& body) {
  thread_local dom::parser shared;
  dom::parser own;
  dom::parser& parser = body.size() <= kMaxBytesForSharedParser ? shared : own;
  dom::object request;
  auto error = parser.allocate(std::max(body.size(), kMaxBytesForSharedParser), net::kMaxJsonDepth + 1);
  if (error == simdjson::SUCCESS) error = parser.parse(body).get(request);
  if (error != simdjson::SUCCESS) throw BadInput("the body must be a JSON object: {}", simdjson::error_message(error));

  RoutingKey key;
  for (const auto [name, value] : request) {
    if (value.is_null()) continue;
    std::string_view text;
    if (name == "model") {
      if (value.get(text) != simdjson::SUCCESS) throw BadInput("model must be a string");
      key.model = text;
    } else if (name == "min_version") {
      if (value.get(key.min_version) != simdjson::SUCCESS || key.min_version < 0)
        throw BadInput("min_version must be an integer of at least 0");
    } else if (name == "cache_salt") {
      if (value.get(text) == simdjson::SUCCESS) key.cache_salt = text;
    } else if (name == "prompt" || name == "token_ids" || name == "messages" || name == "input") {
      flatten(value, key.prompt);
    }
  }
  return key;
}

// The inside of the array that follows the first such key, if it holds no array or string.
std::optional<std::string_view> flat_array(std::string_view body, std::string_view quoted_key) {
  const std::size_t key = body.find(quoted_key);
  if (key == std::string_view::npos) return std::nullopt;
  const std::size_t open = body.find_first_not_of(": \t\r\n", key + quoted_key.size());
  if (open == std::string_view::npos || body[open] != '[') return std::nullopt;
  const std::size_t close = body.find(']', open);
  if (close == std::string_view::npos || close == open + 1) return std::nullopt;
  const std::string_view inside = body.substr(open + 1, close - open - 1);
  for (const char nested : {'[', '{', '"'}) {
    if (inside.find(nested) != std::string_view::npos) return std::nullopt;
  }
  return inside;
}

}  // namespace

RoutingKey parse_routing_key(const std::string& body, std::string spare) {
  // Token ids are most of a body, and reading them as numbers would cost more than the rest of routing. Their text
  // tells prompts apart as well, so the parser gets a mark in their place.
  constexpr std::string_view kMark = "-1,";
  std::optional<std::string_view> ids = flat_array(body, R"("prompt")");
  if (!ids) ids = flat_array(body, R"("token_ids")");
  if (!ids) return parse_whole(body);
  const auto start = static_cast<std::size_t>(ids->data() - body.data());
  RoutingKey key = parse_whole(body.substr(0, start).append("-1").append(body, start + ids->size()));
  if (key.prompt != kMark) return parse_whole(body);

  key.prompt = std::move(spare);
  key.prompt.resize(ids->size() + simdjson::SIMDJSON_PADDING);
  std::size_t length = 0;
  if (simdjson::minify(ids->data(), ids->size(), key.prompt.data(), length) != simdjson::SUCCESS)
    return parse_whole(body);
  key.prompt.resize(length);
  key.prompt += ',';
  return key;
}

}  // namespace noria::router
