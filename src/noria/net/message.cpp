#include "noria/net/message.h"

#include <algorithm>

#include "noria/base/error.h"

namespace noria::net {

std::string_view header(const Headers& headers, std::string_view name) {
  const auto found = headers.lower_bound(name);
  return found != headers.end() && found->first == name ? std::string_view(found->second) : std::string_view();
}

void authorize(Request& request, std::string_view token) {
  if (token.empty()) return;
  request.headers.erase("authorization");
  request.headers.emplace("authorization", std::string("Bearer ").append(token));
}

void check_token(std::string_view what, std::string_view token) {
  if (std::ranges::any_of(token, [](unsigned char c) { return c <= ' ' || c > '~'; }))
    throw BadInput("{} may hold only printable ASCII characters, and no spaces", what);
}

Response text_response(std::string text, int status) {
  return {.status = status, .headers = {{"content-type", "text/plain; charset=utf-8"}}, .body = std::move(text)};
}

Response json_response(std::string json, int status) {
  return {.status = status, .headers = {{"content-type", "application/json"}}, .body = std::move(json)};
}

Request json_request(std::string path, std::string json) {
  return {.method = "POST",
          .path = std::move(path),
          .headers = {{"content-type", "application/json"}},
          .body = std::move(json)};
}

}  // namespace noria::net
