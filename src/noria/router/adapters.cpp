#include "noria/router/adapters.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/router/fields.h"

namespace noria::router {
namespace {

constexpr Seconds kFirstRetry{0.02};

// A mount may show a folder late, and the folder's config before its weights.
bool mount_lags(const net::Reply& reply) {
  if (reply.ok() || !reply.failure.empty()) return false;
  const std::string message = net::error_message(reply.response);
  return message.find("No adapter found") != std::string::npos ||
         message.find("doesn't contain tensors") != std::string::npos;
}

net::Response name_in_use(const std::string& adapter) {
  return net::error_response(
      400, fmt::format("The lora adapter '{}' has already been loaded. Use a new name.", adapter), "InvalidUserInput");
}

net::Response busy(const std::string& adapter) {
  return net::error_response(409, fmt::format("The lora adapter '{}' is being loaded or unloaded.", adapter));
}

}  // namespace

struct Adapters::Load {
  Change change;
  net::Responder responder;
  Seconds deadline;
  bool refused = false;  // By a replica that is alive, so the others need not keep trying.
};

void Adapters::load(net::Request request, const net::Responder& responder) {
  const std::string adapter = required_text(request, "lora_name");
  Intent& intent = fleet_.intent();
  if (intent.changing(adapter)) return responder.send(busy(adapter));
  // Even with load_inplace: a swap that fails on one replica could not be undone on the others.
  if (intent.wants(adapter)) return responder.send(name_in_use(adapter));

  const auto load = std::make_shared<Load>(Load{
      .change = {Change::Kind::kLoad, std::move(request), adapter, intent.next_serial()},
      .responder = responder,
      .deadline = monotonic_now() + options_.load_timeout,
  });
  fleet_.refresh(Fleet::Wait::kForCatchUp, [this, load] { start(load); });
}

void Adapters::start(const std::shared_ptr<Load>& load) {
  const std::string& adapter = load->change.adapter;
  Intent& intent = fleet_.intent();
  if (intent.changing(adapter)) return load->responder.send(busy(adapter));
  if (intent.wants(adapter) || !fleet_.up([&](const Replica& replica) { return replica.has(adapter, 0); }).empty())
    return load->responder.send(name_in_use(adapter));

  intent.begin(adapter);
  gather(
      fleet_.up(),
      [&](const Fleet::Member& replica, const net::Client::OnReply& done) { ask(load, replica, kFirstRetry, done); },
      [this, load](const Answers& answers) {
        look_again(fleet_, answers, [this, load, answers] { conclude(load, answers); });
      });
}

void Adapters::ask(const std::shared_ptr<Load>& load, const Fleet::Member& replica, Seconds next_wait,
                   const net::Client::OnReply& done) {
  const Seconds timeout = std::min(options_.control_timeout, load->deadline - monotonic_now());
  fleet_.apply(replica, load->change, std::max(timeout, kFirstRetry), [=, this](const net::Reply& reply) {
    if (!mount_lags(reply)) {
      if (!reply.ok() && reply.failure.empty() && reply.response.status <= 500) load->refused = true;
      return done(reply);
    }
    const Seconds wait = std::min({next_wait, options_.load_retry, load->deadline - monotonic_now()});
    loop_.after(wait, [=, this] {
      const bool in_time = monotonic_now() + kFirstRetry < load->deadline;
      in_time && !load->refused ? ask(load, replica, 2 * wait, done) : done(reply);
    });
  });
}

void Adapters::conclude(const std::shared_ptr<Load>& load, Answers answers) {
  const std::string& adapter = load->change.adapter;
  Fleet::Members to_undo;
  for (const auto& [replica, reply] : answers) {
    // One that gave no answer may have loaded it all the same.
    const bool may_have_it = reply.ok() || !reply.failure.empty() || replica->has(adapter, 0);
    if (may_have_it && replica->health != Replica::Health::kDown) to_undo.push_back(replica);
  }
  drop_the_dead(answers);
  // A refusal says more than the lag of others. TRL takes any 404 to mean that runtime LoRA is off.
  std::ranges::stable_partition(answers, [](const Answer& answer) { return !mount_lags(answer.reply); });
  for (auto& [replica, reply] : answers) {
    if (!mount_lags(reply)) continue;
    reply.failure = fmt::format("{} did not find the adapter within {:g} s: {}", replica->url.str(),
                                options_.load_timeout.count(), net::error_message(reply.response));
    reply.timed_out = true;
  }

  const net::Response response = verdict(fleet_, answers);
  if (response.status == 200) {
    fleet_.intent().want(load->change);
    return end(adapter, load->responder, response);
  }
  // A replica that cannot undo it now is kept out of service until it has.
  Change undo = Change::unload(adapter);
  undo.request.headers = load->change.request.headers;
  gather(
      to_undo,
      [&](const Fleet::Member& replica, net::Client::OnReply done) {
        fleet_.apply(replica, undo, options_.probe_timeout, std::move(done));
      },
      [this, load, response](const Answers&) {
        fleet_.refresh(Fleet::Wait::kForProbes,
                       [this, load, response] { end(load->change.adapter, load->responder, response); });
      });
}

void Adapters::unload(const net::Request& request, const net::Responder& responder) {
  const Change change{Change::Kind::kUnload, request, required_text(request, "lora_name")};
  Intent& intent = fleet_.intent();
  if (intent.changing(change.adapter)) return responder.send(busy(change.adapter));
  const auto is_base = [&](const Fleet::Member& replica) {
    return std::ranges::any_of(replica->models, [&](const net::ListedModel& model) {
      return !model.is_adapter && model.name == change.adapter;
    });
  };
  if (std::ranges::any_of(fleet_.members(), is_base))
    throw NotFound("The lora adapter '{}' cannot be found.", change.adapter);
  const bool known = intent.wants(change.adapter);
  intent.forget(change.adapter);
  intent.begin(change.adapter);

  const auto conclude = [=, this](Answers answers) {
    const auto lacked_it = [](const Answer& answer) { return answer.reply.response.status == 404; };
    if (known || !std::ranges::all_of(answers, lacked_it)) std::erase_if(answers, lacked_it);
    end(change.adapter, responder,
        known && answers.empty()
            ? net::text_response(fmt::format("Success: LoRA adapter '{}' removed successfully.", change.adapter))
            : verdict(fleet_, answers));
  };
  // Whichever of the two waits ends first takes it.
  const auto proceed = std::make_shared<std::function<void()>>([=, this] {
    fleet_.refresh(Fleet::Wait::kForCatchUp,
                   [=, this] { apply_to_all(fleet_, change, options_.control_timeout, conclude); });
  });
  const auto once = [proceed] {
    if (*proceed) std::exchange(*proceed, nullptr)();
  };
  forwarder_.after_requests_for(change.adapter, once);
  if (*proceed) loop_.after(options_.unload_wait, once);
}

void Adapters::end(const std::string& adapter, const net::Responder& responder, net::Response response) {
  fleet_.intent().end(adapter);
  fleet_.review();
  responder.send(std::move(response));
}

}  // namespace noria::router
