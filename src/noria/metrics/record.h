#pragma once

#include <map>
#include <string>

namespace noria::metrics {

// Named measurements of one step.
using Record = std::map<std::string, double>;

}  // namespace noria::metrics
