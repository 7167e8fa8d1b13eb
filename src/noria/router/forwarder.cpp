#include "noria/router/forwarder.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "noria/net/api.h"

namespace noria::router {
namespace {

// A request that makes replicas fail must not visit them all.
constexpr std::size_t kMaxServerErrors = 3;
// Beyond one for each replica, for those that have come back meanwhile.
constexpr std::size_t kExtraAttempts = 2;

void name_upstream(net::Headers& headers, const Replica& replica) {
  headers.emplace("x-proxy-upstream", std::to_string(replica.index));
}

}  // namespace

struct Forwarder::Job {
  struct Attempt {
    Fleet::Member replica;
    std::size_t returns;
    bool server_error = false;
  };
  struct Countdown {
    std::size_t jobs;
    std::function<void()> then;
  };

  net::Request request;
  std::optional<RoutingKey> key;
  net::Responder responder;

  // For a request to the newest version: its own min_version, and the model that its body names now.
  std::optional<Version> newest_from{};
  std::string named{net::kLatestModel};

  Jobs* list = nullptr;  // Null once it has finished.
  Jobs::iterator place{};
  std::vector<Attempt> attempts{};  // The last is the current one.
  std::optional<net::Client::CallId> call{};
  Balancer::Ticket ticket{};
  bool verified = false;
  bool refreshed = false;
  int stream_status = 0;  // Set once a stream has begun.
  std::optional<net::Response> last_refusal{};
  std::vector<std::shared_ptr<Countdown>> countdowns{};
};

Forwarder::Forwarder(Fleet& fleet, const Options& options)
    : fleet_(fleet),
      options_(options),
      balancer_(options.upstreams.size(), options.imbalance, options.max_tracked_prompts) {
  fleet.on_added = [this](const Replica& replica) { balancer_.add(replica.index); };
  fleet.on_long_silence = [this](const Replica& replica) { take_requests_from(replica); };
}

void Forwarder::generate(net::Request request, const net::Responder& responder) {
  RoutingKey key = parse_routing_key(request.body, std::move(spare_prompt_));
  admit(std::move(request), std::move(key), responder);
}

void Forwarder::read(net::Request request, const net::Responder& responder) {
  admit(std::move(request), std::nullopt, responder);
}

void Forwarder::admit(net::Request request, std::optional<RoutingKey> key, const net::Responder& responder) {
  const auto job =
      std::make_shared<Job>(Job{.request = std::move(request), .key = std::move(key), .responder = responder});
  const auto takes_name = [&](const Fleet::Member& replica) { return replica->has(job->named, 0); };
  if (job->key && job->key->model == net::kLatestModel && std::ranges::none_of(fleet_.members(), takes_name))
    job->newest_from = job->key->min_version;
  const bool waits = job->key && active_.size() >= static_cast<std::size_t>(options_.max_upstream_requests);
  job->list = waits ? &waiting_ : &active_;
  job->place = job->list->insert(job->list->end(), job);
  responder.on_disconnect([this, unanswered = job.get()] {
    // It runs before the answer or never, so the job is still in its list.
    const Handle open = *unanswered->place;
    ++counts_.cancelled;
    release(*open);
    finish(open);
  });
  if (job->key && fleet_.intent().changing(job->key->model))
    return answer(job, net::unknown_model_response(job->key->model));
  if (!waits) attempt(job);
}

Fleet::Members Forwarder::candidates(const Job& job) const {
  if (job.attempts.size() >= fleet_.members().size() + kExtraAttempts) return {};
  return fleet_.up([this, &job](const Replica& replica) {
    if (job.key && replica.is_behind(job.key->model, fleet_.intent().least_version())) return false;
    const auto tried = [&](const Job::Attempt& earlier) {
      return earlier.replica.get() == &replica && earlier.returns == replica.returns;
    };
    return (!job.key || replica.has(job.key->model, job.key->min_version)) && std::ranges::none_of(job.attempts, tried);
  });
}

// Replicas may be at different versions, and a stock vLLM does not know which of its adapters is the newest.
void Forwarder::aim_at_newest(Job& job) const {
  if (!job.key || !job.newest_from) return;
  const net::ListedModel* newest = nullptr;
  const auto rank = [](const net::ListedModel& model) { return std::pair(model.version, model.is_adapter); };
  for (const Fleet::Member& replica : fleet_.up()) {
    for (const net::ListedModel& model : replica->models) {
      if (!fleet_.intent().changing(model.name) && (newest == nullptr || rank(model) > rank(*newest))) newest = &model;
    }
  }
  if (newest == nullptr) return;
  job.key->model = newest->name;
  job.key->min_version = std::max(*job.newest_from, newest->version.value_or(0));
  // Only the replica can tell whether its base model is a version of the run, or the run has yet to reach it.
  const std::string name = newest->is_adapter ? newest->name : std::string(net::kLatestModel);
  if (std::exchange(job.named, name) == name) return;
  // Ordered, because a chat template shows the keys of a tool as they come.
  auto body = nlohmann::ordered_json::parse(job.request.body, nullptr, false);
  if (!body.is_object()) return;
  body["model"] = name;
  job.request.body = body.dump();
}

void Forwarder::attempt(const Handle& job) {
  if (job->list == nullptr) return;
  aim_at_newest(*job);
  const Fleet::Members replicas = candidates(*job);
  if (replicas.empty()) {
    if (std::exchange(job->refreshed, true)) return answer(job, refusal(*job));
    return fleet_.refresh(Fleet::Wait::kForCatchUp, [this, job] { attempt(job); });
  }
  if (!fleet_.intent().blank() && std::ranges::any_of(replicas, &Replica::unverified) &&
      !std::exchange(job->verified, true)) {
    return fleet_.refresh(Fleet::Wait::kForProbes, [this, job] { attempt(job); });
  }
  send(job, replicas);
}

void Forwarder::send(const Handle& job, const Fleet::Members& candidates) {
  Fleet::Member replica;
  if (job->key) {
    if (!job->attempts.empty())
      job->key->prompt = parse_routing_key(job->request.body, std::move(spare_prompt_)).prompt;
    indices_.resize(candidates.size());
    std::ranges::transform(candidates, indices_.begin(), &Replica::index);
    job->ticket = balancer_.acquire(*job->key, indices_);
    spare_prompt_ = std::exchange(job->key->prompt, {});
    replica = *std::ranges::find(candidates, job->ticket.replica, &Replica::index);
  } else {
    replica = candidates[unkeyed_requests_++ % candidates.size()];
  }
  if (!job->attempts.empty()) ++counts_.retries;
  job->attempts.push_back({replica, replica->returns});
  ++replica->open_requests;

  // The list keeps the job alive while it has a call.
  job->call = fleet_.forward(
      *replica, job->request, options_.request_timeout,
      [this, open = job.get()](net::Reply reply) { settle(Handle(*open->place), std::move(reply)); },
      [open = job.get()](const net::Response& head, std::string piece) {
        if (std::exchange(open->stream_status, head.status) == 0) {
          net::Headers headers = head.headers;
          name_upstream(headers, *open->attempts.back().replica);
          open->responder.begin_stream(head.status, std::move(headers));
        }
        open->responder.write(std::move(piece));
      });
}

void Forwarder::settle(const Handle& job, net::Reply reply) {
  release(*job);
  Job::Attempt& current = job->attempts.back();
  if (reply.timed_out) return answer(job, net::error_response(504, reply.failure));
  if (fleet_.is_denial(*current.replica, reply))
    reply.failure = fmt::format("{} denies the router: {}", current.replica->url.str(), net::describe_failure(reply));
  if (!reply.failure.empty()) {
    fleet_.mark_down(*current.replica, reply.failure);
    job->last_refusal = net::error_response(503, reply.failure);
    // On a stream that has begun, an answer cuts the connection.
    return job->stream_status != 0 ? answer(job, *job->last_refusal) : attempt(job);
  }

  const int status = reply.response.status;
  if (status == 200 && job->key) {
    current.replica->breaker.succeeded(monotonic_now());
    // Only now is it plain that the request itself was not at fault.
    for (const Job::Attempt& earlier : job->attempts) {
      if (earlier.server_error) fleet_.blame(*earlier.replica);
    }
  }
  if (job->stream_status != 0) {
    ++counts_.answers_by_status[status];
    job->responder.end_stream();
    return finish(job);
  }

  name_upstream(reply.response.headers, *current.replica);
  current.server_error = status >= 500 && status != 503;
  // The replica has lost the model since its last probe, is full, or is broken. Another may do better.
  const bool worth_another = status == 404 || status == 429 || status >= 500;
  if (!worth_another ||
      std::cmp_greater_equal(std::ranges::count_if(job->attempts, &Job::Attempt::server_error), kMaxServerErrors)) {
    return answer(job, std::move(reply.response));
  }
  if (status == 404 && job->key) current.replica->unverified = true;
  job->last_refusal = std::move(reply.response);
  attempt(job);
}

void Forwarder::take_requests_from(const Replica& replica) {
  for (const Handle& job : std::vector(active_.begin(), active_.end())) {
    if (!job->call || job->attempts.back().replica.get() != &replica || candidates(*job).empty()) continue;
    settle(job, {.failure = replica.down_because});
  }
}

void Forwarder::release(Job& job) {
  if (!job.call) return;
  fleet_.cancel(*std::exchange(job.call, std::nullopt));
  if (job.key) balancer_.release(job.ticket);
  fleet_.request_ended(*job.attempts.back().replica);
}

void Forwarder::answer(const Handle& job, net::Response response) {
  ++counts_.answers_by_status[response.status];
  job->responder.send(std::move(response));
  finish(job);
}

void Forwarder::finish(const Handle& job) {
  std::exchange(job->list, nullptr)->erase(job->place);
  for (const auto& countdown : job->countdowns) {
    if (--countdown->jobs == 0) countdown->then();
  }

  // An attempt may finish its job at once. The loop takes the place of that recursion.
  if (std::exchange(admitting_, true)) return;
  while (!waiting_.empty() && active_.size() < static_cast<std::size_t>(options_.max_upstream_requests)) {
    const Handle next = waiting_.front();
    active_.splice(active_.end(), waiting_, next->place);
    next->list = &active_;
    attempt(next);
  }
  admitting_ = false;
}

void Forwarder::after_requests_for(const std::string& model, const std::function<void()>& then) {
  const auto countdown = std::make_shared<Job::Countdown>(Job::Countdown{0, then});
  for (const Jobs* jobs : {&active_, &waiting_}) {
    for (const Handle& job : *jobs) {
      if (!job->key || job->key->model != model) continue;
      ++countdown->jobs;
      job->countdowns.push_back(countdown);
    }
  }
  if (countdown->jobs == 0) then();
}

net::Response Forwarder::refusal(const Job& job) const {
  if (fleet_.up().empty()) return fleet_.unavailable();
  if (job.last_refusal) return *job.last_refusal;
  const RoutingKey& key = *job.key;
  const Version least = fleet_.intent().least_version();
  if (!fleet_.up([&](const Replica& replica) { return replica.is_behind(key.model, least); }).empty())
    return net::busy_response(
        fmt::format("no replica has caught up with version {}, which the trainer asked for", least));
  const auto had_it = [&](const Fleet::Member& replica) { return replica->has(key.model, key.min_version); };
  if (fleet_.intent().wants(key.model) || std::ranges::any_of(fleet_.members(), had_it)) return fleet_.unavailable();
  if (fleet_.up([&](const Replica& replica) { return replica.has(key.model, 0); }).empty())
    return net::unknown_model_response(key.model);
  return net::error_response(404, fmt::format("No replica has reached version {} of the model.", key.min_version), {},
                             "min_version");
}

}  // namespace noria::router
