#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "noria/base/types.h"
#include "noria/net/client.h"

namespace noria::run {

// Tells the replicas, through their router, that a version is in the bucket. They also poll, so a nudge may be lost and
// nobody waits for its answer. Any thread may call it.
class Nudger {
 public:
  // Until this is called, nudges go nowhere.
  void aim(const std::string& url, const std::string& api_key);
  void nudge(Version version);

 private:
  std::mutex mutex_;
  std::optional<net::Url> url_;
  std::string api_key_;
  net::EventLoop loop_;
  net::Client client_{loop_};
};

}  // namespace noria::run
