#include "noria/run/nudger.h"

#include <fmt/core.h>

namespace noria::run {

void Nudger::aim(const std::string& url, const std::string& api_key) {
  const std::lock_guard lock(mutex_);
  url_ = net::Url::parse(url);
  api_key_ = api_key;
}

void Nudger::nudge(Version version) {
  const std::lock_guard lock(mutex_);
  if (!url_) return;
  net::Request request = net::json_request("/noria/nudge", fmt::format(R"({{"version": {}}})", version));
  net::authorize(request, api_key_);
  client_.send(*url_, request, Seconds(10), [](const net::Reply&) {});
}

}  // namespace noria::run
