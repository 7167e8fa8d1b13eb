#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "noria/net/server.h"
#include "noria/router/balancer.h"
#include "noria/router/fleet.h"

namespace noria::router {

// Passes a request to one replica and its answer back, and tries the others while the client has seen nothing.
// For the loop's thread only.
class Forwarder {
 public:
  struct Counts {
    std::map<int, std::size_t> answers_by_status;
    std::size_t retries = 0;
    std::size_t cancelled = 0;
  };

  Forwarder(Fleet& fleet, const Options& options);
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;

  // To a replica that has its model, where it counts as load. Throws BadInput as parse_routing_key() does.
  void generate(net::Request request, const net::Responder& responder);
  // To the replicas that are up, in turn.
  void read(net::Request request, const net::Responder& responder);

  // Calls back once the requests for a model that are open now have ended.
  void after_requests_for(const std::string& model, const std::function<void()>& then);

  const Balancer& balancer() const { return balancer_; }
  const Counts& counts() const { return counts_; }
  std::size_t waiting() const { return waiting_.size(); }

 private:
  struct Job;
  using Handle = std::shared_ptr<Job>;
  using Jobs = std::list<Handle>;

  void admit(net::Request request, std::optional<RoutingKey> key, const net::Responder& responder);
  Fleet::Members candidates(const Job& job) const;
  void aim_at_newest(Job& job) const;
  void attempt(const Handle& job);
  void send(const Handle& job, const Fleet::Members& candidates);
  void settle(const Handle& job, net::Reply reply);
  void take_requests_from(const Replica& replica);
  void release(Job& job);
  void answer(const Handle& job, net::Response response);
  void finish(const Handle& job);
  net::Response refusal(const Job& job) const;

  Fleet& fleet_;
  const Options& options_;
  Balancer balancer_;
  Counts counts_;
  Jobs active_;
  Jobs waiting_;              // Past max_upstream_requests.
  std::string spare_prompt_;  // Passed from job to job, so that it stays in the cache.
  std::vector<std::size_t> indices_;
  bool admitting_ = false;
  std::size_t unkeyed_requests_ = 0;
};

}  // namespace noria::router
