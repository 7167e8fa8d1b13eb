#include "noria/train/row_runner.h"

#include <algorithm>

#include "noria/base/time.h"
#include "noria/model/memory.h"

namespace noria::train {
namespace {

using Keep = model::Pass::Keep;
using Use = model::Attention::Use;

constexpr double kGib = 1 << 30;

// The places in a tally, after the loss's sums.
enum Count {
  kRows = Loss::kSums,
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
  const model::Config& c = model.config();
  const auto head = static_cast<double>(c.vocab_size * c.hidden_size);
  double linears = 0;
  for (const model::Linear& linear : model.linears()) linears += static_cast<double>(linear.weight->value.numel());
  return {linears - head, static_cast<double>(2 * c.layers * c.heads * c.head_dim), head};
}

StepSize size_of(std::span<const rollout::Group> groups) {
  StepSize size;
  for (const rollout::Group& group : groups) {
    size.samples += std::ssize(group.samples);
    for (const rollout::Sample& sample : group.samples) size.tokens += std::ssize(sample.tokens);
  }
  return size;
}

}  // namespace

RowRunner::RowRunner(const model::Model& model, const model::Adapter* adapter, const model::Model& reference,
                     const TrainerOptions& options)
    : reference_(reference),
      options_(options),
      arena_(model.device()),
      policy_{model, adapter, options.loss.temperature, arena_} {
  check_loss(options.loss);
}

RowLimits RowRunner::measure_limits(int ranks) const {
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

at::Tensor RowRunner::reference_logprobs(const Row& row) {
  if (options_.loss.beta == 0) return {};
  model::Pass pass(reference_, pass_inputs(reference_, row.layout, {}, {row.positions, {}}, Use::kScoring), arena_);
  return Predictor{reference_, nullptr, policy_.temperature, arena_}.logprobs(pass.forward(Keep::kNothing),
                                                                              row.targets);
}

RowRunner::Tally RowRunner::run(std::span<const rollout::Group> groups, Forest forest, int rank, int ranks,
                                const std::function<void()>& between_rows) {
  if (!limits_) limits_ = measure_limits(ranks);
  const Cost cost = cost_of(policy_.model);
  const RowPlan plan = plan_rows(share_of(std::move(forest), rank, ranks, cost), options_, *limits_, cost);
  Loss loss(policy_, options_.loss, size_of(groups));
  Tally tally(kCounts);
  for (const Row& row : plan.rows) {
    if (between_rows) between_rows();
    const at::Tensor reference = reference_logprobs(row);
    const std::int64_t tokens = std::ssize(row.layout.tokens);
    const Stopwatch forward;
    const model::Outputs outputs{row.positions, model::all_rows(policy_.adapter, std::ssize(row.positions))};
    model::Pass pass(
        policy_.model,
        pass_inputs(policy_.model, row.layout, model::all_rows(policy_.adapter, tokens), outputs, Use::kTraining),
        arena_);
    const at::Tensor hidden = pass.forward(plan.checkpoints(row) ? Keep::kInputs : Keep::kActivations);
    tally[kForwardS] += forward.seconds();
    tally[kRecomputeS] += pass.backward(loss.backward(hidden, row, reference)).count();
    tally[kRows] += 1;
    tally[kCheckpointed] += plan.checkpoints(row) ? 1 : 0;
    tally[kTokens] += static_cast<double>(tokens);
    tally[kTargets] += static_cast<double>(row.targets.size());
    tally[kSamples] += static_cast<double>(row.samples);
    tally[kLongest] = std::max(tally[kLongest], static_cast<double>(tokens));
  }
  tally[kBudget] = static_cast<double>(plan.token_budget);
  tally[kCost] = plan.cost;
  std::ranges::copy(loss.sums(), tally.begin());
  return tally;
}

metrics::Record RowRunner::metrics(std::span<const Tally> tallies) const {
  Tally sum(kCounts), most(kCounts);
  for (const Tally& tally : tallies) {
    for (std::size_t i = 0; i < kCounts; ++i) {
      sum[i] += tally[i];
      most[i] = std::max(most[i], tally[i]);
    }
  }
  metrics::Record record = Loss::metrics(options_.loss, sum, sum[kTargets]);
  record["batch/microbatches_per_step"] = sum[kRows];
  record["batch/forwarded_tokens_per_step"] = sum[kTokens];
  record["batch/trained_tokens_per_step"] = sum[kTargets];
  record["batch/samples_with_signal"] = sum[kSamples];
  record["batch/token_budget"] = most[kBudget];
  record["batch/ranks"] = static_cast<double>(tallies.size());
  if (sum[kRows] > 0) {
    record["batch/samples_per_row"] = sum[kSamples] / sum[kRows];
    record["batch/row_tokens_mean"] = sum[kTokens] / sum[kRows];
    record["batch/row_tokens_max"] = most[kLongest];
    record["batch/row_fill_frac"] = sum[kTokens] / sum[kRows] / most[kBudget];
    record["batch/row_imbalance"] = most[kCost] * static_cast<double>(tallies.size()) / sum[kCost];
    record["batch/checkpointed_frac"] = sum[kCheckpointed] / sum[kRows];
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
