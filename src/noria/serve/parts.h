#pragma once

#include <memory>

#include "noria/net/event_loop.h"
#include "noria/serve/adapter_table.h"
#include "noria/serve/completion_request.h"
#include "noria/serve/engine.h"
#include "noria/sync/follower.h"

namespace noria::serve {

// What the routes of a replica work on.
struct Parts {
  const Options& options;
  const TextCodec& text;
  ModelLimits limits;
  ModelCard card;
  Engine& engine;
  AdapterTable& adapters;
  // Null without a bucket.
  Follower* follower;
  // The server's own thread, and one for work that blocks.
  net::EventLoop& loop;
  net::EventLoop& loader;
};

}  // namespace noria::serve
