#pragma once

#include <cstdint>
#include <vector>

namespace noria {

using Token = std::int32_t;
using Tokens = std::vector<Token>;

// Counts published versions of the policy. Version 0 is the base model.
using Version = std::int64_t;

}  // namespace noria
