#pragma once

#include <functional>
#include <vector>

#include "noria/net/server.h"
#include "noria/router/fleet.h"

// Calls that concern every replica. Those that are down catch up when they return. For the loop's thread only.
namespace noria::router {

struct Answer {
  Fleet::Member replica;
  net::Reply reply;
};
using Answers = std::vector<Answer>;

// Makes a call to each replica, and calls back with all the replies.
void gather(const Fleet::Members& replicas, const std::function<void(const Fleet::Member&, net::Client::OnReply)>& call,
            std::function<void(Answers)> then);

// Sends a change to the replicas that are up, and notes that the others have missed it. It calls back with the table
// refreshed, and without the failures of replicas that have died.
void apply_to_all(Fleet& fleet, const Change& change, Seconds timeout, std::function<void(Answers)> then);

// Refreshes the table after a change, with a health check if the change has failed anywhere.
void look_again(Fleet& fleet, const Answers& answers, std::function<void()> then);

// A replica that dies during a change does not fail it: it serves nothing until it has caught up. One that ran out of
// time does. For use after look_again().
void drop_the_dead(Answers& answers);

// The first failure, or else the first answer. With no answers, the fleet's 503.
net::Response verdict(const Fleet& fleet, const Answers& answers);

// Pauses, resumes or resets the prefix cache.
void broadcast(Fleet& fleet, Change change, Seconds timeout, const net::Responder& responder);

}  // namespace noria::router
