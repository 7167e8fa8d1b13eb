#pragma once

#include <optional>
#include <string>

#include "noria/net/message.h"
#include "noria/net/model_list.h"

// The JSON bodies of the routes that change the fleet.
namespace noria::router {

// Throws BadInput unless the body is a JSON object with some text under that name.
std::string required_text(const net::Request& request, const char* name);

// Throws BadInput unless the body is a JSON object whose `version` is a version. Returns its `min_version`, if any.
std::optional<Version> read_nudge(const net::Request& request);

// The call that loaded a listed adapter. Nothing for a base model, or a version that the replica took from a bucket.
std::optional<net::Request> load_request(const net::ListedModel& model);

net::Request unload_request(const std::string& adapter);

}  // namespace noria::router
