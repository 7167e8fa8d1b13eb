#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "noria/router/forwarder.h"

namespace noria::router {

// The routes that describe the fleet. For the loop's thread only.
class Reports {
 public:
  Reports(Fleet& fleet, const Forwarder& forwarder, const Options& options)
      : fleet_(fleet), forwarder_(forwarder), options_(options) {}

  // The merged /v1/models: each name once, at its highest version, with how many replicas have that.
  net::Response model_list() const;
  net::Response stats() const;
  // Its figures from the replicas are at most half a second old.
  void upstreams(const net::Responder& responder);
  void metrics(const net::Responder& responder);

 private:
  // Reads each replica's /metrics. Concurrent calls share one reading.
  void scrape(std::function<void()> then);
  std::string_view scraped(const Replica& replica) const;
  net::Response upstream_list() const;
  net::Response exposition() const;

  Fleet& fleet_;
  const Forwarder& forwarder_;
  const Options& options_;
  std::map<std::string, std::string> texts_by_url_;
  Seconds scraped_at_{0};
  std::vector<std::function<void()>> waiting_;
};

}  // namespace noria::router
