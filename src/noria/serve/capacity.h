#pragma once

#include <cstdint>
#include <optional>

#include "noria/model/memory.h"
#include "noria/serve/options.h"
#include "noria/serve/scheduler.h"

namespace noria::model {
class Model;
}  // namespace noria::model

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
};

// How much a replica holds and runs at once.
struct Capacity : SchedulerOptions {
  std::int64_t max_model_len = 0;
};

// Fills in what the options leave open. `card` is the accelerator's memory with the weights loaded, and is absent on
// the CPU. Throws BadInput for limits that cannot be met.
Capacity plan_capacity(const Options& options, const Footprint& model, const std::optional<model::Memory>& card);

// The same for a loaded model, on its device as that is now.
Capacity plan_capacity(const Options& options, const model::Model& model);

}  // namespace noria::serve
