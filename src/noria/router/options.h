#pragma once

#include <string>
#include <vector>

#include "noria/base/time.h"

namespace noria::router {

struct Options {
  std::vector<std::string> upstreams{};
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 takes a free port.

  int imbalance = 8;  // See Balancer.
  int max_tracked_prompts = 100'000;

  Seconds poll_interval{1};
  Seconds probe_timeout{5};       // For /v1/models and /health.
  Seconds control_timeout{300};   // For pause, resume, and adapter load and unload.
  Seconds request_timeout{3600};  // For each attempt of a forwarded request.
};

}  // namespace noria::router
