#pragma once

#include "noria/train/options.h"
#include "noria/train/packing.h"

namespace noria::train {

// In tokens of one row.
struct RowLimits {
  // A longer row keeps the device no busier.
  std::int64_t efficient;
  // The most that the memory holds, without and with checkpointing.
  std::int64_t plain, checkpointed;
};

struct RowPlan {
  std::vector<Row> rows;
  std::int64_t token_budget = 0;
  // A row with more tokens is checkpointed.
  std::int64_t most_plain = 0;
  // The multiplications of its forward passes, with a share more for those that are repeated.
  double cost = 0;

  bool checkpoints(const Row& row) const { return std::ssize(row.layout.tokens) > most_plain; }
};

// Follows the options that are set. Otherwise a row is checkpointed only if it would not fit, and the budget is the
// efficient one, or as much more as it takes not to compute long shared prefixes again in row after row.
RowPlan plan_rows(const Forest& forest, const RowOptions& options, const RowLimits& limits, const Cost& cost);

}  // namespace noria::train
