#pragma once

#include <memory>

#include "noria/router/broadcast.h"
#include "noria/router/forwarder.h"

namespace noria::router {

// Loads and unloads adapters on the whole fleet. For the loop's thread only.
class Adapters {
 public:
  Adapters(net::EventLoop& loop, Fleet& fleet, Forwarder& forwarder, const Options& options)
      : loop_(loop), fleet_(fleet), forwarder_(forwarder), options_(options) {}

  // All or nothing. A replica that does not see the files yet is asked again until load_timeout, which is a 504.
  // After any failure the adapter is unloaded from the others before the answer. It serves nothing until all have it.
  void load(net::Request request, const net::Responder& responder);

  // New requests for it are refused at once, and open ones get unload_wait to end. 404 only if no replica had it.
  void unload(const net::Request& request, const net::Responder& responder);

 private:
  struct Load;

  void start(const std::shared_ptr<Load>& load);
  void ask(const std::shared_ptr<Load>& load, const Fleet::Member& replica, Seconds next_wait,
           const net::Client::OnReply& done);
  void conclude(const std::shared_ptr<Load>& load, Answers answers);
  void end(const std::string& adapter, const net::Responder& responder, net::Response response);

  net::EventLoop& loop_;
  Fleet& fleet_;
  Forwarder& forwarder_;
  const Options& options_;
};

}  // namespace noria::router
