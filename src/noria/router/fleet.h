#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "noria/net/client.h"
#include "noria/net/model_list.h"
#include "noria/router/options.h"

namespace noria::router {

// Which replicas are up and what each serves, learned from their /v1/models. For the loop's thread only.
class Fleet {
 public:
  using Replicas = std::vector<std::size_t>;

  // Throws BadInput for a bad or repeated URL.
  Fleet(net::EventLoop& loop, net::Client& client, const Options& options);

  // Refreshes now and at every poll interval.
  void poll();

  // Calls back once the table is no older than this call. It does not wait for a replica that timed out last time,
  // unless none is up. Concurrent calls share their probes.
  void refresh(std::function<void()> then);

  // Skips the replica until it next answers a probe.
  void mark_down(std::size_t replica, std::string cause);

  const net::Url& url(std::size_t replica) const { return replicas_[replica].url; }
  Replicas up() const;
  // Those that are up and have the model at that version or later. An empty name is the base model.
  Replicas serving(const std::string& model, Version min_version) const;
  // Whether a replica had it before it went down.
  bool lost(const std::string& model, Version min_version) const;

  // A 503 that says why each replica is down.
  net::Response unavailable() const;
  // The merged /v1/models: each name once, at its highest version, with how many replicas have that.
  net::Response model_list() const;

 private:
  struct Waiter {
    std::size_t probes_left;
    std::function<void()> then;
  };
  using Waiters = std::vector<std::shared_ptr<Waiter>>;

  struct Replica {
    net::Url url;
    std::string down_because = "not reached yet";  // Empty while it is up.
    bool probed = false;
    bool silent = false;
    std::vector<net::ListedModel> models{};
    bool probing = false;
    Waiters for_next_probe{};

    bool has(const std::string& model, Version min_version) const;
  };

  void probe(std::size_t replica);
  void record(std::size_t replica, const net::Reply& reply);

  net::EventLoop& loop_;
  net::Client& client_;
  const Options& options_;
  std::vector<Replica> replicas_;
};

}  // namespace noria::router
