#pragma once

#include <string>
#include <vector>

#include "noria/metrics/advice.h"

namespace noria::metrics {

// A stretch of steps with one bottleneck.
struct Phase {
  Bottleneck bottleneck = Bottleneck::kUnknown;
  double first_step = NAN;
  double last_step = NAN;
};

struct Diagnosis {
  Bottleneck bottleneck = Bottleneck::kUnknown;  // Of the latest phase.
  std::string summary{};
  std::vector<Phase> phases{};
  std::vector<std::string> evidence{};
  std::vector<Advice> advice{};
  std::vector<std::string> missing{};
  Record figures{};  // The main ones of the steps that were judged.
};

// Judges blocks of a few steps, long enough to hold a whole cycle of syncs. A bottleneck counts once it has held for
// three blocks in a row, so that a slow step or a short outage changes nothing.
//
// For a long run, `earlier` holds means over equal spans of the steps before `history`. They only add to the phases.
// There, the time of syncs is spread over all of a span's steps.
Diagnosis diagnose(const History& history, const Setup& setup, const History& earlier = {});

}  // namespace noria::metrics
