#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace noria::net {

// Names are in lower case. The server and the client own the headers that frame a message (content-length,
// transfer-encoding, connection, host and the like): they neither report nor copy them.
using Headers = std::multimap<std::string, std::string, std::less<>>;
using Query = std::map<std::string, std::string, std::less<>>;

struct Request {
  std::string method = "GET";
  std::string path = "/";  // As sent, without the query.
  Query query{};           // Percent-decoded.
  Headers headers{};
  std::string body{};
  bool from_loopback = false;  // Set by the server: the peer is on this machine.
};

struct Response {
  int status = 200;
  Headers headers{};
  std::string body{};
};

// The first value under a lower-case name, or an empty string.
std::string_view header(const Headers& headers, std::string_view name);

// Replaces the request's credentials with a bearer token. An empty token changes nothing.
void authorize(Request& request, std::string_view token);

// Throws BadInput, which does not quote the token, unless it can travel in a header.
void check_token(std::string_view what, std::string_view token);

Response text_response(std::string text, int status = 200);
Response json_response(std::string json, int status = 200);
Request json_request(std::string path, std::string json);

}  // namespace noria::net
