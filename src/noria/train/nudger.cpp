#include "noria/train/nudger.h"

#include <fmt/core.h>

namespace noria::train {

void Nudger::aim(const std::string& url) {
  const std::lock_guard lock(mutex_);
  url_ = net::Url::parse(url);
}

void Nudger::nudge(Version version) {
  const std::lock_guard lock(mutex_);
  if (!url_) return;
  client_.send(*url_, net::json_request("/noria/nudge", fmt::format(R"({{"version": {}}})", version)), Seconds(10),
               [](const net::Reply&) {});
}

}  // namespace noria::train
