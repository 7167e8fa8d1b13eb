#pragma once

#include "noria/net/server.h"
#include "noria/serve/parts.h"

// The handlers of a replica. They run on Parts::loop, and a thrown Error becomes the reply.
namespace noria::serve {

using Route = void(const Parts&, const net::Request&, const net::Responder&);

// generate_route.cpp
Route completions, chat_completions, generate_tokens;

// control_routes.cpp
Route pause, resume, reset_prefix_cache, load_lora_adapter, unload_lora_adapter, nudge;

// status_routes.cpp
Route health, is_paused, models, server_info, metrics;

}  // namespace noria::serve
