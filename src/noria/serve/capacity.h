#pragma once

#include <cstdint>
#include <optional>

#include "noria/model/memory.h"
#include "noria/serve/options.h"
#include "noria/serve/scheduler.h"

namespace noria::serve {

// What a model asks of a device's memory.
struct Footprint {
  std::int64_t max_positions = 0;
  std::int64_t weight_bytes = 0;
  // One token's keys and values.
  std::int64_t slot_bytes = 0;
  // Activations, for each token of a step.
  std::int64_t token_bytes = 0;
  // Logits, for each sequence of a step.
  std::int64_t sequence_bytes = 0;
  // An adapter of rank 1 on every linear layer.
  std::int64_t rank_bytes = 0;
  // One sequence's recurrent state, which is part of the cache.
  std::int64_t state_bytes = 0;
};

// How much a replica holds and runs at once.
struct Capacity : SchedulerOptions {
  std::int64_t max_model_len = 0;
};

// Fills in what the options leave open. `memory` is the device's, with the weights loaded. Throws BadInput for limits
// that cannot be met.
Capacity plan_capacity(const Options& options, const Footprint& model, const model::Memory& memory, bool is_host);

// The same on a device as it is now.
Capacity plan_capacity(const Options& options, const Footprint& model, c10::Device device);

}  // namespace noria::serve
