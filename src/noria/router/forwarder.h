#pragma once

#include <memory>
#include <optional>

#include "noria/net/client.h"
#include "noria/net/server.h"
#include "noria/router/balancer.h"
#include "noria/router/fleet.h"

namespace noria::router {

// Passes a request to one replica and its answer back, and tries the others while the client has seen nothing.
// For the loop's thread only.
class Forwarder {
 public:
  Forwarder(net::Client& client, Fleet& fleet, const Options& options);

  // With a key, only replicas that have its model qualify, and the request counts as load. Without, any that is up.
  void forward(net::Request request, std::optional<RoutingKey> key, const net::Responder& responder);

  // The body of /proxy/stats.
  net::Response stats() const;

 private:
  struct Job;

  void attempt(const std::shared_ptr<Job>& job);
  void settle(const std::shared_ptr<Job>& job, net::Reply reply);
  void release(Job& job);
  net::Response refusal(const Job& job) const;

  net::Client& client_;
  Fleet& fleet_;
  const Options& options_;
  Balancer balancer_;
  std::size_t unkeyed_requests_ = 0;
};

}  // namespace noria::router
