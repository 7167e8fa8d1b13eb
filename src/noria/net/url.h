#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "noria/net/message.h"

namespace noria::net {

// Where a server is: http[s]://HOST[:PORT][/PREFIX].
struct Url {
  std::string host;
  std::uint16_t port = 80;
  std::string prefix{};  // Goes before each request's path. No slash at the end.
  bool tls = false;

  // Throws BadInput for anything else.
  static Url parse(std::string_view text);

  std::string authority() const;
  std::string origin() const;  // SCHEME://HOST:PORT
  std::string str() const;
};

Query parse_query(std::string_view text);

// Empty, or starting with a question mark.
std::string format_query(const Query& query);

}  // namespace noria::net
