#include "noria/net/api.h"

#include <nlohmann/json.hpp>

#include "noria/base/error.h"

namespace noria::net {
namespace {

using nlohmann::json;

constexpr std::size_t kMaxQuotedBytes = 300;

std::string_view usual_type(int status) {
  if (status == 404) return "NotFoundError";
  if (status == 503) return "ServiceUnavailableError";
  return status < 500 ? "BadRequestError" : "InternalServerError";
}

// The parser itself takes any depth, but copying or printing its result recurses.
bool too_deep(std::string_view text) {
  // Most bodies have too few brackets, and counting those is far quicker than following strings.
  int brackets = 0;
  for (const char open : {'[', '{'}) {
    for (auto at = text.find(open); at != text.npos && brackets <= kMaxJsonDepth; at = text.find(open, at + 1))
      ++brackets;
  }
  if (brackets <= kMaxJsonDepth) return false;

  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

Response error_response(int status, std::string_view message, std::string_view type, std::string_view param) {
  const json error{{"message", message},
                   {"type", type.empty() ? usual_type(status) : type},
                   {"param", param.empty() ? json() : json(param)},
                   {"code", status}};
  return json_response(dump_json({{"error", error}}), status);
}

Response error_response(const std::exception& error) {
  int status = 500;
  if (dynamic_cast<const BadInput*>(&error) != nullptr) status = 400;
  if (dynamic_cast<const NotFound*>(&error) != nullptr) status = 404;
  if (dynamic_cast<const Retryable*>(&error) != nullptr) status = 503;
  return error_response(status, error.what());
}

bool is_generation(std::string_view path) { return path.ends_with("/completions") || path.ends_with("/generate"); }

Response busy_response(std::string_view message) {
  Response response = error_response(503, message);
  response.headers.emplace("retry-after", "1");
  return response;
}

bool is_busy(const Response& response) { return response.status == 503 && response.headers.contains("retry-after"); }

Response unknown_model_response(std::string_view model) {
  return error_response(404, fmt::format("The model `{}` does not exist.", model), {}, "model");
}

std::string check_not_from_browser(const Request& request) {
  // Browsers name an origin on every POST and DELETE, also when a rebound host name makes it look like ours.
  if (!request.headers.contains("origin") && !request.headers.contains("sec-fetch-site")) return {};
  return fmt::format("{} takes no requests from web pages", request.path);
}

std::string error_message(const Response& response) {
  json body = too_deep(response.body) ? json() : json::parse(response.body, nullptr, false);
  if (body.is_object()) {
    json& error = body["error"];
    const json& message = error.is_object() ? error["message"] : error;
    if (message.is_string()) return message.get<std::string>();
  }
  // Messages reach Python as text, and a cut or binary body is not UTF-8.
  return json::parse(dump_json(response.body.substr(0, kMaxQuotedBytes))).get<std::string>();
}

std::string describe_failure(const Reply& reply) {
  if (!reply.failure.empty()) return reply.failure;
  const std::string message = error_message(reply.response);
  return fmt::format("status {}{}{}", reply.response.status, message.empty() ? "" : ": ", message);
}

void check_json_depth(std::string_view text) {
  if (too_deep(text)) throw BadInput("the JSON body is nested more than {} deep", kMaxJsonDepth);
}

json parse_json_object(std::string_view text) {
  check_json_depth(text);
  try {
    json value = json::parse(text);
    if (!value.is_object()) throw BadInput("the body must be a JSON object, not {}", value.type_name());
    return value;
  } catch (const json::parse_error& error) {
    throw BadInput("the body is not valid JSON at byte {}", error.byte);
  } catch (const json::out_of_range&) {
    throw BadInput("the JSON body holds a number that is too large");
  }
}

std::string dump_json(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

}  // namespace noria::net
