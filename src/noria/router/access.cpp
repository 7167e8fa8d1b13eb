#include "noria/router/access.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "noria/net/server.h"

namespace noria::router {
namespace {

bool is_hf_job(const net::Url& url) { return url.tls && url.host.ends_with(".hf.jobs"); }

// A shell pattern for SCHEME://HOST or SCHEME://HOST:PORT, in which a wildcard never stands for a dot.
bool matches(std::string pattern, const net::Url& url) {
  std::string origin = url.origin();
  for (std::string* text : {&pattern, &origin}) std::ranges::replace(*text, '.', '/');
  return fnmatch(pattern.c_str(), origin.c_str(), FNM_PATHNAME) == 0 ||
         fnmatch(pattern.c_str(), origin.substr(0, origin.rfind(':')).c_str(), FNM_PATHNAME) == 0;
}

}  // namespace

std::string token_for(const Options& options, const net::Url& replica) {
  return options.upstream_token.empty() && is_hf_job(replica) ? options.hf_token : options.upstream_token;
}

void sign(const Options& options, const net::Url& replica, net::Request& request) {
  net::authorize(request, token_for(options, replica));
  if (options.upstream_key.empty()) return;
  request.headers.erase(net::kKeyHeader);
  request.headers.emplace(net::kKeyHeader, options.upstream_key);
}

bool signs_for(const Options& options, const net::Url& replica) {
  return !options.upstream_key.empty() || !token_for(options, replica).empty();
}

std::string check_may_edit_fleet(const Options& options, const net::Request& request) {
  const bool relayed = request.headers.contains("forwarded") || request.headers.contains("x-forwarded-for");
  if (!options.api_key.empty() || (request.from_loopback && !relayed)) return {};
  return "replicas are added and drained from the router's own machine, unless it was started with NORIA_API_KEY";
}

std::string check_may_add(const Options& options, const net::Url& replica) {
  const auto is_there = [&](const std::string& first) { return net::Url::parse(first).origin() == replica.origin(); };
  const auto allows = [&](const std::string& pattern) { return matches(pattern, replica); };
  if (std::ranges::any_of(options.upstreams, is_there) || std::ranges::any_of(options.allowed_upstreams, allows))
    return {};
  if (!options.allowed_upstreams.empty())
    return fmt::format("{} matches none of the router's --allow-upstream patterns", replica.origin());

  const std::string token = token_for(options, replica);
  const auto is_known = [&](const std::string& secret) { return secret.empty() || secret == options.api_key; };
  if (is_known(options.upstream_key) && (is_known(token) || (token == options.hf_token && is_hf_job(replica))))
    return {};
  return fmt::format("the router would send its token to {0}; start it with --allow-upstream {0}", replica.origin());
}

}  // namespace noria::router
