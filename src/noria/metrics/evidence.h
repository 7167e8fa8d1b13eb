#pragma once

#include <string>
#include <vector>

#include "noria/metrics/bottleneck.h"

namespace noria::metrics {

// The verdict in one sentence.
std::string summary(Bottleneck bottleneck, const Figures& figures);

// The figures that bear on the verdict, as sentences. `early` is from the start of the run.
std::vector<std::string> evidence(const Figures& figures, const Figures& early, const Setup& setup);

// The metrics and limits whose absence leaves the verdict unknown, or weaker than it could be.
std::vector<std::string> missing(Bottleneck bottleneck, const Figures& figures, const Setup& setup);

}  // namespace noria::metrics
