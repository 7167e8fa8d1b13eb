#pragma once

#include <string>

#include "noria/net/message.h"
#include "noria/net/url.h"
#include "noria/router/options.h"

// Who may change the fleet, and where the router's token may go.
namespace noria::router {

// The bearer token for a replica, or an empty string.
std::string token_for(const Options& options, const net::Url& replica);

// Gives the request that token and the replicas' key, in place of the client's.
void sign(const Options& options, const net::Url& replica, net::Request& request);
bool signs_for(const Options& options, const net::Url& replica);

// Each of these gives the reason for a refusal, or an empty string.

// Adding and draining need the API key. Without one, they need a direct connection from this machine.
std::string check_may_edit_fleet(const Options& options, const net::Request& request);

// A replica may be added at the scheme, host and port of a first one, or where `allowed_upstreams` says. Without such
// patterns it may be anywhere, provided that the caller cannot learn a token that way.
std::string check_may_add(const Options& options, const net::Url& replica);

}  // namespace noria::router
