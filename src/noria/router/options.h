#pragma once

#include <string>
#include <vector>

#include "noria/base/time.h"

namespace noria::router {

struct Options {
  std::vector<std::string> upstreams{};
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 takes a free port.

  std::string api_key{};                         // What clients must send, if it is set.
  std::string upstream_token{};                  // Sent to every replica.
  std::string upstream_key{};                    // The replicas' own key, where a gateway takes the token.
  std::string hf_token{};                        // Without upstream_token, sent to https://*.hf.jobs alone.
  std::vector<std::string> allowed_upstreams{};  // See check_may_add().

  int imbalance = 8;  // See Balancer.
  int max_tracked_prompts = 100'000;
  int max_upstream_requests = 16384;  // Open at the replicas together. Further ones wait in the router.

  Seconds poll_interval{1};
  Seconds probe_timeout{5};        // For /v1/models and /health.
  Seconds silence_timeout{30};     // A replica that is unreachable for so long loses its open requests to the others.
  Seconds ejection_time{5};        // See Breaker.
  Seconds control_timeout{300};    // For each call that pauses, resumes, loads or unloads.
  Seconds load_timeout{300};       // For an adapter's load, with its retries.
  Seconds load_retry{0.25};        // The longest wait before a replica whose mount lags is asked again.
  Seconds unload_wait{120};        // For the open requests on an adapter that is to be unloaded.
  Seconds request_timeout{3600};   // For each attempt of a forwarded request.
  Seconds heartbeat_interval{15};  // See net::ClientOptions.
  Seconds stats_interval{0};       // Between log lines with the routing counts. 0 is never.
};

}  // namespace noria::router
