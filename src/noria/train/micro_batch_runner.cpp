#include "noria/train/micro_batch_runner.h"

#include <algorithm>

#include "noria/base/time.h"
#include "noria/model/memory.h"

namespace noria::train {
namespace {

using run::Cost;
using Keep = model::Pass::Keep;
using Use = model::Attention::Use;

constexpr double kGib = 1 << 30;

// The places in a tally, after the loss's sums.
enum Count {
  kBatches = Loss::kSums,
  kCheckpointed,
  kTokens,
  kTargets,
  kSamples,
  kLongest,
  kBudget,
  kCost,
  kForwardS,
  kRecomputeS,
  kCounts
};

Cost cost_of(const model::Model& model) {
  Cost cost{0, 0, static_cast<double>(model.config().vocab_size * model.config().hidden_size)};
  for (const model::Step& step : model.steps()) {
    const model::Block::Needs needs = step.block->needs(model.kernels());
    cost.token += static_cast<double>(needs.multiplies);
    cost.pair += static_cast<double>(needs.pair_multiplies);
  }
  return cost;
}

model::PassInputs inputs_of(const Predictor& predictor, const MicroBatch& batch, Use use,
                            std::span<const std::int16_t> routes = {}) {
  const model::Outputs outputs{batch.positions, model::all_rows(predictor.adapter, std::ssize(batch.positions))};
  return pass_inputs(predictor.model, batch.layout, model::all_rows(predictor.adapter, std::ssize(batch.layout.tokens)),
                     outputs, use, {.routes = routes});
}

}  // namespace

MicroBatchRunner::MicroBatchRunner(const model::Model& model, const model::Adapter* adapter,
                                   const model::Model& reference, const model::Adapter* reference_adapter,
                                   const TrainerOptions& options)
    : options_(options),
      arena_(model.device()),
      policy_{model, adapter, options.loss.temperature, arena_},
      reference_{reference, reference_adapter, options.loss.temperature, arena_} {
  check_loss(options.loss);
}

run::MicroBatchLimits MicroBatchRunner::measure_limits(int ranks) const {
  const model::Model& model = policy_.model;
  const bool cpu = model.device().is_cpu();
  // A table of logits; other devices also make two temporary ones. The ranks of a CPU run may share one host.
  const auto head = static_cast<double>(policy_.chunk_positions() * model.config().vocab_size * (cpu ? 4 : 12));
  const double spare = (model::memory_of(model.device()).free / (cpu ? ranks : 1) - head) / 2;
  const double bytes = kGib * options_.activation_memory_gib.value_or(spare / kGib);
  const auto tokens = [&](Keep keep) {
    return static_cast<std::int64_t>(bytes) / model::Pass::token_bytes(model, keep);
  };
  return {cpu ? 1024 : 16384, tokens(Keep::kActivations), tokens(Keep::kInputs)};
}

run::MicroBatchPlan MicroBatchRunner::plan_share(Forest forest, int rank, int ranks) {
  if (!limits_) limits_ = measure_limits(ranks);
  const Cost cost = cost_of(policy_.model);
  return plan_micro_batches(share_of(std::move(forest), rank, ranks, cost), options_, *limits_, cost);
}

double MicroBatchRunner::sum_logprobs(Forest forest, int rank, int ranks) {
  const run::MicroBatchPlan plan = plan_share(std::move(forest), rank, ranks);
  double sum = 0;
  for (const MicroBatch& batch : plan.batches) {
    model::Pass pass(policy_.model, inputs_of(policy_, batch, Use::kScoring), arena_);
    sum += policy_.logprobs(pass.forward(Keep::kNothing), batch.targets).sum().item<double>();
  }
  return sum;
}

// The reference is a model of its own, and chooses its own experts.
at::Tensor MicroBatchRunner::reference_logprobs(const MicroBatch& batch) {
  if (options_.loss.beta == 0) return {};
  model::Pass pass(reference_.model, inputs_of(reference_, batch, Use::kScoring), arena_);
  return reference_.logprobs(pass.forward(Keep::kNothing), batch.targets);
}

MicroBatchRunner::Tally MicroBatchRunner::run_all(std::span<const rollout::Group> groups, Forest forest, int rank,
                                                  int ranks, const std::function<void()>& between) {
  const run::MicroBatchPlan plan = plan_share(std::move(forest), rank, ranks);
  Loss loss(policy_, options_.loss, run::size_of(groups));
  Tally tally(kCounts);
  for (const MicroBatch& batch : plan.batches) {
    between();
    const at::Tensor reference = reference_logprobs(batch);
    const std::int64_t tokens = std::ssize(batch.layout.tokens);
    const Stopwatch forward;
    model::Pass pass(policy_.model, inputs_of(policy_, batch, Use::kTraining, batch.routes), arena_);
    const at::Tensor hidden = pass.forward(plan.checkpoints(batch) ? Keep::kInputs : Keep::kActivations);
    tally[kForwardS] += forward.seconds();
    tally[kRecomputeS] += pass.backward(loss.backward(hidden, batch, reference)).count();
    tally[kBatches] += 1;
    tally[kCheckpointed] += plan.checkpoints(batch) ? 1 : 0;
    tally[kTokens] += static_cast<double>(tokens);
    tally[kTargets] += static_cast<double>(batch.targets.size());
    tally[kSamples] += static_cast<double>(batch.samples);
    tally[kLongest] = std::max(tally[kLongest], static_cast<double>(tokens));
  }
  tally[kBudget] = static_cast<double>(plan.token_budget);
  tally[kCost] = plan.cost;
  std::ranges::copy(loss.sums(), tally.begin());
  return tally;
}

metrics::Record MicroBatchRunner::metrics(std::span<const Tally> tallies) const {
  Tally sum(kCounts), most(kCounts);
  for (const Tally& tally : tallies) {
    for (std::size_t i = 0; i < kCounts; ++i) {
      sum[i] += tally[i];
      most[i] = std::max(most[i], tally[i]);
    }
  }
  metrics::Record record = Loss::metrics(options_.loss, sum, sum[kTargets]);
  record["batch/microbatches_per_step"] = sum[kBatches];
  record["batch/forwarded_tokens_per_step"] = sum[kTokens];
  record["batch/trained_tokens_per_step"] = sum[kTargets];
  record["batch/samples_with_signal"] = sum[kSamples];
  record["batch/token_budget"] = most[kBudget];
  record["batch/ranks"] = static_cast<double>(tallies.size());
  if (sum[kBatches] > 0) {
    record["batch/samples_per_row"] = sum[kSamples] / sum[kBatches];
    record["batch/row_tokens_mean"] = sum[kTokens] / sum[kBatches];
    record["batch/row_tokens_max"] = most[kLongest];
    record["batch/row_fill_frac"] = sum[kTokens] / sum[kBatches] / most[kBudget];
    record["batch/row_imbalance"] = most[kCost] * static_cast<double>(tallies.size()) / sum[kCost];
    record["batch/checkpointed_frac"] = sum[kCheckpointed] / sum[kBatches];
  }
  const at::Device device = policy_.model.device();
  const model::Memory memory = model::memory_of(device);
  record["perf/memory_gib"] = memory.peak / kGib;
  record["perf/memory_total_gib"] = memory.total / kGib;
  // On other devices the host's clock sees only the launches.
  if (!device.is_cpu()) return record;
  record["perf/fwd_s"] = most[kForwardS];
  record["perf/recompute_s"] = most[kRecomputeS];
  return record;
}

}  // namespace noria::train
