#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "noria/model/lora_options.h"
#include "noria/model/model_options.h"
#include "noria/run/options.h"

namespace noria::train {

struct TrainerOptions : run::MicroBatchOptions {
  model::ModelOptions model;
  // The Hub id or folder, as saved adapters name it.
  std::string model_name;
  // Absent: train every weight.
  std::optional<model::LoraOptions> lora;
  run::LossOptions loss;
  run::OptimizerOptions optimizer;
  std::uint64_t seed = 0;
};
BOOST_DESCRIBE_STRUCT(TrainerOptions, (run::MicroBatchOptions), (model, model_name, lora, loss, optimizer, seed))

}  // namespace noria::train
