#pragma once

#include <string>

#include "noria/net/message.h"

// The JSON bodies of the routes that change the fleet.
namespace noria::router {

// Throws BadInput unless the body is a JSON object with some text under that name.
std::string required_text(const net::Request& request, const char* name);

// Throws BadInput unless the body is a JSON object whose `version` is a version.
void check_nudge(const net::Request& request);

net::Request unload_request(const std::string& adapter);

}  // namespace noria::router
