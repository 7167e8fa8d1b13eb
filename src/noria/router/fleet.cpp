#include "noria/router/fleet.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/router/access.h"
#include "noria/router/socket_shares.h"

namespace noria::router {
namespace {

using Health = Replica::Health;

constexpr std::size_t kMaxReplicas = 1024;
constexpr int kMaxDenials = 3;

auto find_url(const Fleet::Members& members, const net::Url& url) {
  return std::ranges::find(members, url.str(), [](const Fleet::Member& replica) { return replica->url.str(); });
}

std::string describe(const Change& step) {
  return step.adapter.empty() ? step.request.path : fmt::format("{} for {:?}", step.request.path, step.adapter);
}

}  // namespace

bool Replica::has(const std::string& model, Version min_version) const {
  return std::ranges::any_of(models, [&](const net::ListedModel& listed) {
    // The name of an adapter without a version already says which weights it is.
    return (model.empty() ? !listed.is_adapter : listed.name == model) &&
           listed.version.value_or(min_version) >= min_version;
  });
}

bool Replica::is_behind(const std::string& model, Version least) const {
  return std::ranges::any_of(models, [&](const net::ListedModel& listed) {
    return !listed.is_adapter && (model.empty() || listed.name == model) && listed.version < least;
  });
}

std::string Replica::trouble(Seconds now) const {
  if (health == Health::kDown) return down_because;
  if (draining) return url.str() + " is draining";
  if (health == Health::kCatchingUp) return url.str() + " is being given the fleet's adapters and state";
  return breaker.ejected(now) ? url.str() + " fails requests that others serve" : "";
}

struct Fleet::Waiter {
  Wait wait;
  std::size_t replicas_left;
  std::function<void()> then;

  void replica_done() {
    if (--replicas_left == 0) wake();
  }
  void wake() {
    if (then) std::exchange(then, nullptr)();
  }
};

// A replica has one probe at a time. Each probe that finds it behind leads to one step, and then to the next probe.
struct Fleet::Watched : Replica {
  using Waiters = std::vector<std::shared_ptr<Waiter>>;

  explicit Watched(Replica replica) : Replica(std::move(replica)) {}

  bool has_bequest = false;  // The router started with it, and has yet to see its adapters.
  bool was_missed = false;
  bool probing = false;
  bool stepping = false;
  bool health_due = true;
  bool warned = false;
  bool silent = false;
  std::optional<Seconds> unreachable_since;
  Seconds behind_since{0};
  Seconds next_step_at{0};
  std::string last_step;
  Waiters for_this_probe;
  Waiters for_next_probe;
  std::map<net::Client::CallId, net::Client::OnReply> open_changes;
};

Fleet::Fleet(net::EventLoop& loop, const Options& options)
    : loop_(loop),
      options_(options),
      client_(loop, {.max_connections = SocketShares().to_replicas,
                     .heartbeat_interval = options.heartbeat_interval,
                     .on_hang_up = [this](const net::Url& url) { hung_up(url); }}) {
  for (const std::string& upstream : options.upstreams) {
    const net::Url url = net::Url::parse(upstream);
    if (find_url(members_, url) != members_.end()) throw BadInput("the upstream {} is given twice", url.str());
    add(url);
  }
  for (const Member& member : members_) static_cast<Watched&>(*member).has_bequest = true;
}

Fleet::~Fleet() {
  // These callbacks may hold their own replica.
  for (const Member& member : members_) {
    auto& replica = static_cast<Watched&>(*member);
    replica.for_this_probe.clear();
    replica.for_next_probe.clear();
    replica.open_changes.clear();
  }
}

void Fleet::add(const net::Url& url) {
  if (const auto known = find_url(members_, url); known != members_.end()) {
    (*known)->draining = false;
    return;
  }
  if (members_.size() == kMaxReplicas) throw BadInput("the router takes at most {} replicas", kMaxReplicas);
  std::size_t index = 0;
  while (index < members_.size() && members_[index]->index == index) ++index;
  const auto replica = std::make_shared<Watched>(Replica{index, url, Breaker(options_.ejection_time)});
  replica->down_because = url.str() + ": not reached yet";
  members_.insert(members_.begin() + static_cast<std::ptrdiff_t>(index), replica);
  if (on_added) on_added(*replica);
}

void Fleet::drain(const net::Url& url) {
  const auto found = find_url(members_, url);
  if (found == members_.end()) throw NotFound("{} is not a replica of this router", url.str());
  (*found)->draining = true;
  if ((*found)->open_requests == 0) members_.erase(found);
}

void Fleet::request_ended(Replica& replica) {
  if (--replica.open_requests == 0 && replica.draining) drain(replica.url);
}

void Fleet::poll() {
  for (const Member& member : members_) {
    const Subject replica = std::static_pointer_cast<Watched>(member);
    replica->health_due = true;
    probe(replica);
  }
  loop_.after(options_.poll_interval, [this] { poll(); });
}

void Fleet::check_health(std::function<void()> then) {
  for (const Member& member : members_) static_cast<Watched&>(*member).health_due = true;
  refresh(Wait::kForProbes, std::move(then));
}

void Fleet::refresh(Wait wait, std::function<void()> then) {
  const bool none_up = up().empty();
  if (none_up) wait = Wait::kForCatchUp;
  if (wait == Wait::kForProbes) {
    // The probes may show that every replica has restarted.
    then = [this, then = std::move(then)] {
      const bool returning = std::ranges::count(members_, Health::kCatchingUp, &Replica::health) > 0;
      returning&& up().empty() ? refresh(Wait::kForCatchUp, then) : then();
    };
  }
  const auto waiter = std::make_shared<Waiter>(Waiter{.wait = wait, .replicas_left = 0, .then = std::move(then)});
  for (const Member& member : members_) {
    const Subject replica = std::static_pointer_cast<Watched>(member);
    const bool slow = replica->silent || (replica->health == Health::kCatchingUp &&
                                          monotonic_now() - replica->behind_since > options_.probe_timeout);
    if ((slow && !none_up) || (replica->stepping && wait == Wait::kForProbes)) continue;
    ++waiter->replicas_left;
    replica->for_next_probe.push_back(waiter);
    probe(replica);
  }
  if (waiter->replicas_left == 0) return loop_.post([waiter] { waiter->wake(); });
  loop_.after(2 * options_.probe_timeout, [weak = std::weak_ptr(waiter)] {
    if (const auto late = weak.lock()) late->wake();
  });
}

void Fleet::review() {
  for (const Member& member : members_) {
    const Subject replica = std::static_pointer_cast<Watched>(member);
    if (replica->health != Health::kUp || !intent_.next_step(replica->holdings, replica->models)) continue;
    replica->health = Health::kCatchingUp;
    replica->behind_since = monotonic_now();
    probe(replica);
  }
}

void Fleet::hung_up(const net::Url& server) {
  for (const Member& member : members_) {
    auto& replica = static_cast<Watched&>(*member);
    if (replica.probing || replica.url.origin() != server.origin()) continue;
    replica.unverified = true;
    replica.holdings.doubt();
  }
}

void Fleet::probe(const Subject& replica) {
  if (std::exchange(replica->probing, true)) return;
  replica->for_this_probe = std::exchange(replica->for_next_probe, {});
  if (!std::exchange(replica->health_due, false) && replica->health != Health::kDown) return list_models(replica);
  // vLLM goes on listing its models after its engine has died.
  send(*replica, {.path = "/health"}, options_.probe_timeout, [this, replica](const net::Reply& reply) {
    if (reply.failure.empty() && reply.response.status < 500) return list_models(replica);
    probe_failed(replica, reply, "/health gave " + net::describe_failure(reply));
  });
}

void Fleet::list_models(const Subject& replica) {
  send(*replica, {.path = "/v1/models"}, options_.probe_timeout, [this, replica](const net::Reply& reply) {
    if (!reply.ok()) return probe_failed(replica, reply, net::describe_failure(reply));
    try {
      replica->models = net::parse_model_list(reply.response.body);
    } catch (const Error& error) {
      return probe_failed(replica, reply, error.what());
    }
    // What a latecomer holds may have been unloaded meanwhile.
    if (std::exchange(replica->has_bequest, false) && !(replica->was_missed && intent_.has_unloaded()))
      intent_.inherit(replica->models);
    replica->silent = replica->unverified = false;
    replica->unreachable_since.reset();
    catch_up(replica);
  });
}

void Fleet::probe_failed(const Subject& replica, const net::Reply& reply, const std::string& cause) {
  const bool answered = reply.failure.empty();
  mark_down(*replica, answered ? fmt::format("{}: {}", replica->url.str(), cause) : reply.failure);
  replica->was_missed = true;
  replica->silent = reply.timed_out;
  if (answered) {
    replica->unreachable_since.reset();
  } else if (!replica->unreachable_since) {
    replica->unreachable_since = monotonic_now();
  } else if (monotonic_now() - *replica->unreachable_since >= options_.silence_timeout) {
    give_up_on(replica);
  }
  end_probe(replica);
}

void Fleet::give_up_on(const Subject& replica) {
  for (const auto& [call, on_reply] : std::exchange(replica->open_changes, {})) {
    client_.cancel(call);
    on_reply({.failure = replica->down_because});
  }
  on_long_silence(*replica);
}

void Fleet::catch_up(const Subject& replica) {
  const std::optional<Change> step = intent_.next_step(replica->holdings, replica->models);
  if (!step) {
    if (std::exchange(replica->health, Health::kUp) != Health::kUp) ++replica->returns;
    if (std::exchange(replica->warned, false)) spdlog::info("replica {} is up", replica->url.str());
    replica->last_step.clear();
  } else if (replica->last_step == describe(*step)) {
    mark_down(*replica, fmt::format("{} took {} to no effect", replica->url.str(), describe(*step)));
    replica->next_step_at = monotonic_now() + options_.poll_interval;
  } else if (replica->health != Health::kDown || monotonic_now() >= replica->next_step_at) {
    return take_step(replica, *step);
  }
  end_probe(replica);
}

void Fleet::take_step(const Subject& replica, const Change& step) {
  if (std::exchange(replica->health, Health::kCatchingUp) != Health::kCatchingUp)
    replica->behind_since = monotonic_now();
  replica->stepping = true;
  replica->last_step = describe(step);
  apply(replica, step, options_.control_timeout, [this, replica, step](const net::Reply& reply) {
    replica->stepping = false;
    // The next probe shows whether an unload or a reset that was refused still matters.
    const bool needed = (step.kind == Change::Kind::kLoad && !step.inherited) || step.kind == Change::Kind::kPause;
    if (reply.ok() || (!needed && reply.failure.empty() && reply.response.status <= 500)) {
      replica->probing = false;
      return probe(replica);
    }
    mark_down(*replica,
              fmt::format("{} cannot take {}: {}", replica->url.str(), describe(step), net::describe_failure(reply)));
    replica->next_step_at = monotonic_now() + options_.load_retry;
    replica->for_this_probe = std::exchange(replica->for_next_probe, {});
    end_probe(replica);
  });

  Watched::Waiters impatient;
  for (const auto& waiters : {std::exchange(replica->for_this_probe, {}), std::exchange(replica->for_next_probe, {})}) {
    for (const auto& waiter : waiters)
      (waiter->wait == Wait::kForCatchUp ? replica->for_next_probe : impatient).push_back(waiter);
  }
  for (const auto& waiter : impatient) waiter->replica_done();
}

void Fleet::end_probe(const Subject& replica) {
  const Watched::Waiters served = std::exchange(replica->for_this_probe, {});
  replica->probing = false;
  if (!replica->for_next_probe.empty()) probe(replica);
  for (const auto& waiter : served) waiter->replica_done();
}

void Fleet::mark_down(Replica& replica, std::string cause) {
  auto& watched = static_cast<Watched&>(replica);
  if (!std::exchange(watched.warned, true)) spdlog::warn("skipping a replica: {}", cause);
  watched.last_step.clear();
  replica.health = Health::kDown;
  replica.down_because = std::move(cause);
  replica.holdings.doubt();
}

void Fleet::blame(Replica& replica) {
  if (!replica.breaker.failed(monotonic_now())) return;
  ++replica.ejections;
  spdlog::warn("ejecting the replica {} for a while: it fails requests that others serve", replica.url.str());
}

net::Client::CallId Fleet::send(const Replica& replica, net::Request request, Seconds timeout,
                                net::Client::OnReply on_reply) {
  sign(options_, replica.url, request);
  return client_.send(replica.url, request, timeout, std::move(on_reply));
}

net::Client::CallId Fleet::forward(const Replica& replica, net::Request& request, Seconds timeout,
                                   net::Client::OnReply on_reply, net::Client::OnPiece on_piece) {
  const bool signs = signs_for(options_, replica.url);
  // The token is for this replica alone, and the request may go on to another.
  const net::Headers own = signs ? request.headers : net::Headers();
  if (signs) sign(options_, replica.url, request);
  const auto call = client_.send_borrowed(replica.url, request, timeout, std::move(on_reply), std::move(on_piece));
  if (signs) request.headers = own;
  return call;
}

bool Fleet::is_denial(const Replica& replica, const net::Reply& reply) const {
  return (reply.response.status == 401 || reply.response.status == 403) && signs_for(options_, replica.url);
}

void Fleet::apply(const Member& replica, const Change& change, Seconds timeout, net::Client::OnReply on_reply,
                  int denials) {
  auto& open_changes = static_cast<Watched&>(*replica).open_changes;
  const auto call = std::make_shared<net::Client::CallId>();
  const auto finish = [=, this, &open_changes, on_reply = std::move(on_reply)](net::Reply reply) {
    open_changes.erase(*call);
    if (is_denial(*replica, reply) && denials < kMaxDenials) {
      return loop_.after(options_.load_retry * (1 << denials),
                         [=, this] { apply(replica, change, timeout, on_reply, denials + 1); });
    }
    replica->holdings.record(change, reply.failure.empty() ? reply.response.status : Holdings::kNoAnswer);
    on_reply(std::move(reply));
  };
  *call = send(*replica, change.request, timeout, finish);
  open_changes.emplace(*call, finish);
}

Fleet::Members Fleet::up(const std::function<bool(const Replica&)>& test) const {
  Members found;
  found.reserve(members_.size());
  for (const Member& replica : members_) {
    if (replica->health == Health::kUp && !replica->draining && (!test || test(*replica))) found.push_back(replica);
  }
  const auto ejected = [now = monotonic_now()](const Member& replica) { return replica->breaker.ejected(now); };
  if (!std::ranges::all_of(found, ejected)) std::erase_if(found, ejected);
  return found;
}

net::Response Fleet::unavailable() const {
  if (members_.empty()) return net::error_response(503, "every replica has been drained");
  std::vector<std::string> causes;
  for (const Member& replica : members_) {
    if (std::string cause = replica->trouble(monotonic_now()); !cause.empty()) causes.push_back(std::move(cause));
  }
  return net::error_response(
      503, fmt::format("{} of {} replicas are down: {}", causes.size(), members_.size(), fmt::join(causes, "; ")));
}

}  // namespace noria::router
