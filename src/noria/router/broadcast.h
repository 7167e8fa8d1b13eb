#pragma once

#include <functional>
#include <vector>

#include "noria/net/client.h"
#include "noria/net/server.h"
#include "noria/router/fleet.h"

namespace noria::router {

// The routes that concern every replica. Replicas that are down are skipped. For the loop's thread only.
class Broadcast {
 public:
  Broadcast(net::Client& client, Fleet& fleet, const Options& options)
      : client_(client), fleet_(fleet), options_(options) {}

  // 200 while at least one replica is healthy.
  void health(const net::Responder& responder);
  // 200 only if every replica answers 200.
  void to_all(const net::Request& request, const net::Responder& responder);
  // If one replica fails, the adapter is unloaded from the others before the answer.
  void load_adapter(const net::Request& request, const net::Responder& responder);
  // 404 only if no replica had it.
  void unload_adapter(const net::Request& request, const net::Responder& responder);

 private:
  struct Answer {
    std::size_t replica;
    net::Reply reply;
  };
  using Answers = std::vector<Answer>;
  using OnAnswers = std::function<void(Answers)>;

  void with_live_replicas(const net::Responder& responder, std::function<void(const Fleet::Replicas&)> then);
  void gather(const Fleet::Replicas& replicas, const net::Request& request, Seconds timeout, const OnAnswers& then);
  void finish_load(const Answers& answers, const net::Request& unload, const net::Responder& responder);
  // The first failure, or else the first answer.
  net::Response verdict(const Answers& answers) const;

  net::Client& client_;
  Fleet& fleet_;
  const Options& options_;
};

}  // namespace noria::router
