#pragma once

#include <exception>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "noria/net/client.h"
#include "noria/net/message.h"

// The conventions of vLLM's HTTP API that the replica, the router and the rollout share.
namespace noria::net {

inline constexpr int kMaxJsonDepth = 64;

// {"error": {"message", "type", "param", "code"}}. An empty type is vLLM's usual one for the status, and an empty
// param is null.
Response error_response(int status, std::string_view message, std::string_view type = {}, std::string_view param = {});

// BadInput is 400, NotFound 404, Retryable 503 and anything else 500.
Response error_response(const std::exception& error);

// Whether the path is one of those that sample, and so may stay open for long.
bool is_generation(std::string_view path);

// The 503 of a server that has no room for a request now. Nothing has failed, and the same request may be sent again.
Response busy_response(std::string_view message);
bool is_busy(const Response& response);

// vLLM's 404 for a model or adapter that is not loaded.
Response unknown_model_response(std::string_view model);

// No web page may use a route that changes a server, whatever site it is from. Gives the reason for a refusal, or an
// empty string.
std::string check_not_from_browser(const Request& request);

// The message of an error body, or else the start of the body.
std::string error_message(const Response& response);

// Why a reply is not ok(): the failure, or the status and the server's message.
std::string describe_failure(const Reply& reply);

// Throws BadInput if JSON text is nested more than kMaxJsonDepth deep.
void check_json_depth(std::string_view text);

// Throws BadInput unless the text is one JSON object, nested at most kMaxJsonDepth deep.
nlohmann::json parse_json_object(std::string_view text);

// Compact JSON, in which bytes that are not UTF-8 become U+FFFD instead of throwing.
std::string dump_json(const nlohmann::json& value);

}  // namespace noria::net
