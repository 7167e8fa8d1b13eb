#pragma once

// What the server and the client share of HTTP/1.1. Private to net/: Beast is slow to compile.
#include <algorithm>
#include <array>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/http/basic_parser.hpp>
#include <string>
#include <string_view>

#include "noria/net/loop_state.h"
#include "noria/net/message.h"

namespace noria::net {

namespace http = boost::beast::http;
using asio::ip::tcp;
using Socket = asio::basic_stream_socket<tcp, Executor>;

inline constexpr std::size_t kUsualHeadBytes = 512;

inline bool frames_message(std::string_view name) {
  constexpr std::array<std::string_view, 10> kNames{"connection",        "content-length",   "expect", "host",
                                                    "keep-alive",        "proxy-connection", "te",     "trailer",
                                                    "transfer-encoding", "upgrade"};
  return std::ranges::find(kNames, name) != kNames.end();
}

// Ends a message's head.
inline void write_headers(const Headers& headers, std::string& out) {
  for (const auto& [name, value] : headers) {
    if (frames_message(name) || std::ranges::any_of(value, [](char c) { return c == '\r' || c == '\n'; })) continue;
    out.append(name).append(": ").append(value).append("\r\n");
  }
  out += "\r\n";
}

// Reads one message straight into our own types.
template <bool kIsRequest>
class Parser final : public http::basic_parser<kIsRequest> {
 public:
  Parser(std::size_t max_header_bytes, std::size_t max_body_bytes) : max_header_bytes_(max_header_bytes) {
    this->header_limit(max_header_bytes);
    this->body_limit(max_body_bytes);
    this->eager(true);
  }

  // Takes what it can from `pending` and then `arrived`, and leaves the rest in `pending`.
  error_code feed(std::string& pending, std::string_view arrived) {
    std::string_view input = pending.empty() ? arrived : std::string_view(pending.append(arrived));
    error_code error;
    while (!error && !input.empty() && !this->is_done())
      input.remove_prefix(this->put(asio::const_buffer(input.data(), input.size()), error));
    if (!input.empty() || !pending.empty()) std::string(input).swap(pending);
    if (error != http::error::need_more) return error;
    return pending.size() > max_header_bytes_ ? http::error::header_limit : error_code();
  }

  std::string method;
  std::string target;
  int status = 0;
  int version = 0;
  bool expects_continue = false;
  Headers headers;
  std::string body;

 private:
  using Text = boost::beast::string_view;

  void on_request_impl(http::verb, Text verb, Text path, int http_version, error_code&) override {
    method = verb;
    target = path;
    version = http_version;
  }
  void on_response_impl(int code, Text, int, error_code&) override { status = code; }

  void on_field_impl(http::field field, Text name, Text value, error_code&) override {
    if (this->is_header_done()) return;  // A trailer.
    if (field == http::field::expect) expects_continue = boost::beast::iequals(value, "100-continue");
    std::string lower(name);
    for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    if (!frames_message(lower)) headers.emplace(std::move(lower), std::string(value));
  }
  // Only later releases of Beast declare it.
  void on_trailer_field_impl(http::field, Text, Text, error_code&) {}  // NOLINT(modernize-use-override)

  void on_body_init_impl(const boost::optional<std::uint64_t>& length, error_code&) override {
    // A peer that only announces a large body gets no memory for it.
    body.reserve(std::min<std::uint64_t>(length.value_or(0), 256 << 10));
  }
  std::size_t on_body_impl(Text piece, error_code&) override {
    body.append(piece.data(), piece.size());
    return piece.size();
  }
  std::size_t on_chunk_body_impl(std::uint64_t, Text piece, error_code& error) override {
    return on_body_impl(piece, error);
  }

  void on_header_impl(error_code&) override {}
  void on_chunk_header_impl(std::uint64_t, Text, error_code&) override {}
  void on_finish_impl(error_code&) override {}

  std::size_t max_header_bytes_;
};

}  // namespace noria::net
