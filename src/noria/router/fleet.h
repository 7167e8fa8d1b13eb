#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "noria/net/client.h"
#include "noria/net/model_list.h"
#include "noria/router/breaker.h"
#include "noria/router/intent.h"
#include "noria/router/options.h"

namespace noria::router {

// What the fleet knows of one replica.
struct Replica {
  enum class Health { kDown, kCatchingUp, kUp };

  std::size_t index;  // Free for another once this one has been drained.
  net::Url url;
  Breaker breaker;

  Health health = Health::kDown;
  std::string down_because = "not reached yet";
  bool draining = false;
  bool unverified = false;  // It hung up since its last probe, so it may have restarted.
  std::size_t returns = 0;  // How often it has come up.
  std::size_t ejections = 0;
  std::size_t open_requests = 0;
  std::vector<net::ListedModel> models{};
  Holdings holdings{};

  // An empty name is the base model.
  bool has(const std::string& model, Version min_version) const;
  // Whether that is its base model, at an earlier version.
  bool is_behind(const std::string& model, Version least) const;
  // Why it gets no new requests, or an empty string.
  std::string trouble(Seconds now) const;
};

// The table of replicas. It probes them, and keeps each out of service until it has caught up with the intent.
// For the loop's thread only.
class Fleet {
 public:
  using Member = std::shared_ptr<Replica>;
  using Members = std::vector<Member>;
  enum class Wait { kForProbes, kForCatchUp };

  // Throws BadInput for a bad or repeated URL.
  Fleet(net::EventLoop& loop, const Options& options);
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet();

  // Probes now and at every poll interval.
  void poll();

  // Calls back once the table is no older than this call, or after two probe timeouts. Unless none is up, it does not
  // wait for a replica that timed out last time or has long been catching up. Concurrent calls share their probes.
  void refresh(Wait wait, std::function<void()> then);
  // The same, with a call to each /health.
  void check_health(std::function<void()> then);
  // To be called when the intent has changed.
  void review();

  // A replica that is there already stays, and stops draining. Throws BadInput if the table is full.
  void add(const net::Url& url);
  // It gets no new requests, and leaves when its open ones have ended. Throws NotFound.
  void drain(const net::Url& url);
  void request_ended(Replica& replica);

  // Skips the replica until it next answers a probe.
  void mark_down(Replica& replica, std::string cause);
  // It has failed a request that another replica then served.
  void blame(Replica& replica);

  // Sends with the replica's token.
  net::Client::CallId send(const Replica& replica, net::Request request, Seconds timeout,
                           net::Client::OnReply on_reply);
  // The same for a request that outlives the call. It is left as it was.
  net::Client::CallId forward(const Replica& replica, net::Request& request, Seconds timeout,
                              net::Client::OnReply on_reply, net::Client::OnPiece on_piece);
  void cancel(net::Client::CallId call) { client_.cancel(call); }
  // Sends a change and records its outcome. It fails early if the replica falls silent. A denial is tried again.
  void apply(const Member& replica, const Change& change, Seconds timeout, net::Client::OnReply on_reply,
             int denials = 0);
  // Whether the router's own credentials were refused, which is no fault of a client's. A gateway does so now and then.
  bool is_denial(const Replica& replica, const net::Reply& reply) const;

  const Members& members() const { return members_; }  // By index.
  // Those that take new requests and pass the test. Ejected ones count only if there are no others.
  Members up(const std::function<bool(const Replica&)>& test = {}) const;
  // A 503 that says why each replica is down.
  net::Response unavailable() const;

  Intent& intent() { return intent_; }
  const Intent& intent() const { return intent_; }

  std::function<void(const Replica&)> on_added;
  std::function<void(const Replica&)> on_long_silence;

 private:
  struct Waiter;
  struct Watched;
  using Subject = std::shared_ptr<Watched>;

  void hung_up(const net::Url& server);
  void probe(const Subject& replica);
  void list_models(const Subject& replica);
  void probe_failed(const Subject& replica, const net::Reply& reply, const std::string& cause);
  void give_up_on(const Subject& replica);
  void catch_up(const Subject& replica);
  void take_step(const Subject& replica, const Change& step);
  void end_probe(const Subject& replica);

  net::EventLoop& loop_;
  const Options& options_;
  Intent intent_;
  Members members_;
  net::Client client_;
};

}  // namespace noria::router
