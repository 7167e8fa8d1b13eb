#pragma once

#include <string>
#include <vector>

#include "noria/metrics/bottleneck.h"

namespace noria::metrics {

struct Advice {
  std::string setting{};  // Empty for a change that no setting makes, such as other hardware.
  std::string value{};    // JSON, which for these is also TOML.
  double gain = NAN;      // The predicted factor on steps a second.
  bool at_most = false;   // The gain is a bound, since the log does not show what another stage can do.
  Bottleneck next = Bottleneck::kUnknown;
  std::string text{};
};

// The changes worth making, best first and each predicted on its own. The last entry says whether another replica
// would help.
std::vector<Advice> advise(Bottleneck bottleneck, const Figures& figures, const Setup& setup);

}  // namespace noria::metrics
