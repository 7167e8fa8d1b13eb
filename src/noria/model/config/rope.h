#pragma once

#include "noria/model/config/config.h"
#include "noria/model/config/file.h"

namespace noria::model {

// The rope_parameters of transformers 5, completed from the keys that 4 kept beside them.
ConfigFile rope_parameters(const ConfigFile& file);

// Plain, linear, llama3 or YaRN, over that many of a head's dimensions.
Rope rope_of(const ConfigFile& parameters, std::int64_t dim, std::int64_t max_positions);

}  // namespace noria::model
