#include "noria/net/message.h"

namespace noria::net {

std::string_view header(const Headers& headers, std::string_view name) {
  const auto found = headers.lower_bound(name);
  return found != headers.end() && found->first == name ? std::string_view(found->second) : std::string_view();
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
