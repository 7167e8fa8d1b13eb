#include "noria/net/url.h"

#include <algorithm>
#include <cctype>

#include "noria/base/error.h"
#include "noria/base/numbers.h"

namespace noria::net {
namespace {

std::string decode(std::string_view text) {
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool escaped = text[i] == '%' && i + 2 < text.size();
    if (const auto byte = escaped ? parse_whole<unsigned char>(text.substr(i + 1, 2), 16) : std::nullopt) {
      plain += static_cast<char>(*byte);
      i += 2;
    } else {
      plain += text[i] == '+' ? ' ' : text[i];
    }
  }
  return plain;
}

std::string encode(std::string_view text) {
  std::string coded;
  for (const unsigned char c : text) {
    const bool unreserved = c < 0x80 && (std::isalnum(c) != 0 || c == '-' || c == '.' || c == '_' || c == '~');
    coded += unreserved ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return coded;
}

}  // namespace

Url Url::parse(std::string_view text) {
  // These come first and do not quote the text, which may hold a secret.
  if (text.find('@') != std::string_view::npos) throw BadInput("a server's URL cannot hold a user name or password");
  if (text.find_first_of("?#") != std::string_view::npos)
    throw BadInput("a server's URL cannot hold a query or fragment");

  const auto malformed = [&] { return BadInput("'{}' is not a URL of the form http[s]://HOST[:PORT]", text); };
  const bool tls = text.starts_with("https://");
  if (!(tls || text.starts_with("http://")) || std::ranges::any_of(text, [](unsigned char c) { return c <= ' '; }))
    throw malformed();
  std::string_view host = text.substr(text.find("//") + 2);
  while (host.ends_with('/')) host.remove_suffix(1);

  Url url{.host = {}, .port = static_cast<std::uint16_t>(tls ? 443 : 80), .tls = tls};
  if (const auto slash = host.find('/'); slash != std::string_view::npos) {
    url.prefix = host.substr(slash);
    host = host.substr(0, slash);
  }
  if (const auto colon = host.rfind(':'); colon != std::string_view::npos && !host.ends_with(']')) {
    url.port = parse_whole<std::uint16_t>(host.substr(colon + 1)).value_or(0);
    if (url.port == 0) throw malformed();
    host = host.substr(0, colon);
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  url.host = bracketed ? host.substr(1, host.size() - 2) : host;
  if (url.host.empty() || url.host.find_first_of(bracketed ? "[]" : "[]:") != std::string::npos) throw malformed();
  return url;
}

std::string Url::authority() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::string Url::origin() const { return (tls ? "https://" : "http://") + authority(); }

std::string Url::str() const { return origin() + prefix; }

Query parse_query(std::string_view text) {
  Query query;
  while (!text.empty()) {
    const std::string_view pair = text.substr(0, text.find('&'));
    text.remove_prefix(std::min(text.size(), pair.size() + 1));
    const std::string_view name = pair.substr(0, pair.find('='));
    if (!name.empty()) query[decode(name)] = decode(pair.substr(std::min(pair.size(), name.size() + 1)));
  }
  return query;
}

std::string format_query(const Query& query) {
  std::string text;
  for (const auto& [name, value] : query)
    text += fmt::format("{}{}={}", text.empty() ? '?' : '&', encode(name), encode(value));
  return text;
}

}  // namespace noria::net
