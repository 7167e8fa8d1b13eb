#pragma once

// What the server and the client share of HTTP/1.1. Private to net/: Beast is slow to compile.
#include <algorithm>
#include <array>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>
#include <string>
#include <string_view>

#include "noria/net/loop_state.h"
#include "noria/net/message.h"

namespace noria::net {

namespace http = boost::beast::http;
using asio::ip::tcp;
using Socket = asio::basic_stream_socket<tcp, Executor>;
using ReadBuffer = std::array<char, 8 << 10>;

inline bool frames_message(std::string_view name) {
  constexpr std::array<std::string_view, 10> kNames{"connection",        "content-length",   "expect", "host",
                                                    "keep-alive",        "proxy-connection", "te",     "trailer",
                                                    "transfer-encoding", "upgrade"};
  return std::ranges::find(kNames, name) != kNames.end();
}

inline Headers read_headers(const http::fields& fields) {
  Headers headers;
  for (const auto& field : fields) {
    std::string name(field.name_string());
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    if (!frames_message(name)) headers.emplace(std::move(name), std::string(field.value()));
  }
  return headers;
}

// Ends a message's head.
inline void write_headers(const Headers& headers, std::string& out) {
  for (const auto& [name, value] : headers) {
    if (frames_message(name) || value.find_first_of("\r\n") != std::string::npos) continue;
    out.append(name).append(": ").append(value).append("\r\n");
  }
  out += "\r\n";
}

// Moves what it can of one message from the buffer to the parser. Both ends feed the parser themselves, so that one
// read is always pending: that is how they learn at once that the peer has gone.
template <bool kIsRequest>
error_code feed(http::basic_parser<kIsRequest>& parser, std::string& buffer, std::size_t max_line_bytes) {
  error_code error;
  std::size_t used = 0;
  while (!error && used < buffer.size() && !parser.is_done())
    used += parser.put(asio::const_buffer(buffer.data() + used, buffer.size() - used), error);
  buffer.erase(0, used);
  if (error != http::error::need_more) return error;
  return buffer.size() > max_line_bytes ? http::error::header_limit : error_code();
}

}  // namespace noria::net
