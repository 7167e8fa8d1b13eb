#include "noria/run/micro_batch_plan.h"

#include <algorithm>
#include <limits>

namespace noria::run {
namespace {

constexpr std::int64_t kEndless = std::numeric_limits<std::int64_t>::max();
// Checkpointing adds a forward pass to LoRA's two passes, or to full training's three.
constexpr double kCheckpointedCost = 1.4;
// A saving smaller than this is not worth more memory.
constexpr double kWorthwhile = 1.03;

MicroBatchPlan plan_with(const Forest& forest, std::int64_t budget, std::int64_t most_plain, const Cost& cost) {
  MicroBatchPlan plan{pack(forest, budget), budget, most_plain};
  for (const MicroBatch& batch : plan.batches) {
    for (const AttentionSpan& span : batch.layout.spans) {
      plan.cost +=
          cost.of_run(span.queries, std::ssize(span.slots)) * (plan.checkpoints(batch) ? kCheckpointedCost : 1);
    }
    plan.cost += cost.target * static_cast<double>(batch.targets.size());
  }
  return plan;
}

}  // namespace

MicroBatchPlan plan_micro_batches(const Forest& forest, const MicroBatchOptions& options,
                                  const MicroBatchLimits& limits, const Cost& cost) {
  const bool always = options.gradient_checkpointing == true, never = options.gradient_checkpointing == false;
  const std::int64_t most_plain = always ? 0 : never ? kEndless : limits.plain;
  if (options.token_budget) return plan_with(forest, *options.token_budget, most_plain, cost);

  const std::int64_t most = std::max<std::int64_t>(1, never ? limits.plain : limits.checkpointed);
  const std::int64_t most_as_is = always ? most : std::clamp<std::int64_t>(limits.plain, 1, most);
  std::int64_t budget = std::min(limits.efficient, most_as_is);
  MicroBatchPlan best = plan_with(forest, budget, most_plain, cost);
  const double least =
      best.batches.size() > 1 ? plan_with(forest, kEndless, always ? 0 : kEndless, cost).cost : best.cost;
  while (best.cost > kWorthwhile * least && budget < most) {
    budget = std::min(2 * budget, budget < most_as_is ? most_as_is : most);
    MicroBatchPlan larger = plan_with(forest, budget, most_plain, cost);
    if (larger.batches.size() == 1) budget = most;
    if (kWorthwhile * larger.cost < best.cost) best = std::move(larger);
  }
  return best;
}

}  // namespace noria::run
