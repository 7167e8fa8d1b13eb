#include "noria/router/broadcast.h"

#include <algorithm>

#include "noria/net/api.h"

namespace noria::router {
namespace {

bool succeeded(const Answer& answer) { return answer.reply.ok(); }

}  // namespace

void gather(const Fleet::Members& replicas, const std::function<void(const Fleet::Member&, net::Client::OnReply)>& call,
            std::function<void(Answers)> then) {
  if (replicas.empty()) return then({});
  const auto answers = std::make_shared<Answers>();
  const auto shared_then = std::make_shared<decltype(then)>(std::move(then));
  for (const Fleet::Member& replica : replicas) {
    call(replica, [answers, replica, shared_then, expected = replicas.size()](net::Reply reply) {
      answers->push_back({replica, std::move(reply)});
      if (answers->size() == expected) (*shared_then)(std::move(*answers));
    });
  }
}

void apply_to_all(Fleet& fleet, const Change& change, Seconds timeout, std::function<void(Answers)> then) {
  const Fleet::Members up = fleet.up();
  for (const Fleet::Member& replica : fleet.members()) {
    const bool concerned = change.kind == Change::Kind::kResetCache ||
                           (change.kind == Change::Kind::kUnload && replica->has(change.adapter, 0));
    if (concerned && std::ranges::count(up, replica) == 0) replica->holdings.record(change, Holdings::kNoAnswer);
  }
  gather(
      up,
      [&](const Fleet::Member& replica, net::Client::OnReply done) {
        fleet.apply(replica, change, timeout, std::move(done));
      },
      [&fleet, then = std::move(then)](const Answers& answers) {
        look_again(fleet, answers, [then, answers = answers]() mutable {
          drop_the_dead(answers);
          then(std::move(answers));
        });
      });
}

void look_again(Fleet& fleet, const Answers& answers, std::function<void()> then) {
  if (!std::ranges::all_of(answers, succeeded)) return fleet.check_health(std::move(then));
  fleet.refresh(Fleet::Wait::kForProbes, std::move(then));
}

void drop_the_dead(Answers& answers) {
  std::erase_if(answers, [](const Answer& answer) {
    return !succeeded(answer) && !answer.reply.timed_out && answer.replica->health == Replica::Health::kDown;
  });
}

net::Response verdict(const Fleet& fleet, const Answers& answers) {
  if (answers.empty()) return fleet.unavailable();
  auto worst = std::ranges::find_if_not(answers, succeeded);
  if (worst == answers.end()) {
    // vLLM declines a cache reset with status 200.
    worst = std::ranges::find_if(answers, [](const Answer& answer) {
      const std::string& body = answer.reply.response.body;
      return body.starts_with(R"({"success":)") && body.find("false") != std::string::npos;
    });
  }
  const auto& [replica, reply] = worst != answers.end() ? *worst : answers.front();
  net::Response response =
      reply.failure.empty() ? reply.response : net::error_response(reply.timed_out ? 504 : 502, reply.failure);
  if (!reply.ok()) response.headers.emplace("x-proxy-upstream", std::to_string(replica->index));
  return response;
}

void broadcast(Fleet& fleet, Change change, Seconds timeout, const net::Responder& responder) {
  const bool is_switch = change.kind != Change::Kind::kResetCache;
  change.serial = fleet.intent().next_serial();
  fleet.refresh(Fleet::Wait::kForCatchUp, [=, &fleet] {
    if (is_switch) fleet.intent().begin_switch(change);
    apply_to_all(fleet, change, timeout, [=, &fleet](const Answers& answers) {
      if (is_switch) fleet.intent().end_switch(change, std::ranges::any_of(answers, succeeded));
      const net::Response response = verdict(fleet, answers);
      fleet.review();
      responder.send(response);
    });
  });
}

}  // namespace noria::router
