#include "noria/serve/capacity.h"

#include <algorithm>
#include <cmath>

#include "noria/base/error.h"
#include "noria/model/pass.h"

namespace noria::serve {
namespace {

constexpr double kGib = 1 << 30;
// The driver's context, the libraries' workspaces, and what the allocator loses between tensors.
constexpr double kRuntimeBytes = kGib;

double times(std::int64_t count, std::int64_t bytes) { return static_cast<double>(count) * static_cast<double>(bytes); }

// What the replica's share of the card leaves for the cache.
double spare_bytes(const Options& options, const Footprint& model, const SchedulerOptions& step,
                   const model::Memory& card) {
  const auto weights = static_cast<double>(model.weight_bytes);
  const double share = options.gpu_memory_utilization * card.total;
  const double working =
      kRuntimeBytes + times(step.max_step_tokens, model.token_bytes) + times(step.max_sequences, model.sequence_bytes);
  const double spare = std::min(share - weights, card.free) - working;
  // One more adapter is arriving or leaving. The default rank limit is far above the usual ranks, and reserving all
  // that it allows would leave a large model no cache.
  const double adapters = times(options.max_loras + 1, options.max_lora_rank) * static_cast<double>(model.rank_bytes);
  const double cache = spare - std::min(adapters, spare / 2);
  if (cache < times(kBlockTokens, model.slot_bytes)) {
    throw BadInput(
        "no memory is left for a KV cache: the weights take {:.1f} GiB and a step {:.1f} GiB, while "
        "gpu_memory_utilization {:g} allows {:.1f} GiB and other programs leave {:.1f} GiB",
        weights / kGib, working / kGib, options.gpu_memory_utilization, share / kGib, (card.free + weights) / kGib);
  }
  return cache;
}

std::int64_t cache_blocks(const Options& options, const Footprint& model, const SchedulerOptions& step,
                          const std::optional<model::Memory>& card) {
  const double block_bytes = times(kBlockTokens, model.slot_bytes);
  const auto full_batch = [&](std::int64_t length) { return times(step.max_sequences, length / kBlockTokens + 1); };
  if (card && !options.kv_cache_gib) {
    const std::int64_t length = options.max_model_len > 0 ? options.max_model_len : model.max_positions;
    return static_cast<std::int64_t>(
        std::min(spare_bytes(options, model, step, *card) / block_bytes, full_batch(length)));
  }
  const double gib = options.kv_cache_gib.value_or(1);
  // For a tiny model, blocks far beyond a full batch at full length would only cost bookkeeping.
  const double blocks = std::floor(std::min(gib * kGib / block_bytes, 4 * full_batch(model.max_positions)));
  if (!(blocks >= 1)) throw BadInput("a KV cache of {} GiB does not hold one block of this model", gib);
  if (card && blocks * block_bytes > card->free) {
    throw BadInput("a KV cache of {} GiB does not fit the {:.1f} GiB that are free on the device", gib,
                   card->free / kGib);
  }
  return static_cast<std::int64_t>(blocks);
}

Footprint footprint_of(const model::Model& model) {
  const model::Config& config = model.config();
  constexpr std::int64_t kFloat = sizeof(float);
  Footprint footprint{.max_positions = config.max_positions,
                      .slot_bytes = model::KvStore::slot_bytes(model),
                      .token_bytes = model::Pass::token_bytes(model, model::Pass::Keep::kNothing),
                      // As the head writes them, in fp32, and once more for the sampler to work in.
                      .sequence_bytes = 3 * kFloat * config.vocab_size};
  for (const auto& [name, parameter] : model.parameters()) {
    footprint.weight_bytes += static_cast<std::int64_t>(parameter.value.nbytes());
  }
  // In fp32, and cast to bf16.
  for (const model::Linear& linear : model.linears()) {
    footprint.rank_bytes += (kFloat + kFloat / 2) * (linear.weight->value.size(0) + linear.weight->value.size(1));
  }
  return footprint;
}

}  // namespace

Capacity plan_capacity(const Options& options, const Footprint& model, const std::optional<model::Memory>& card) {
  SchedulerOptions step{.max_sequences = options.max_num_seqs.value_or(card ? 256 : 128),
                        .max_step_tokens = options.max_num_batched_tokens.value_or(card ? 4096 : 512)};
  if (step.max_sequences < 1 || step.max_step_tokens < 1) {
    throw BadInput("max_num_seqs and max_num_batched_tokens must be at least 1");
  }
  if (!(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1)) {
    throw BadInput("gpu_memory_utilization must be above 0 and at most 1, not {}", options.gpu_memory_utilization);
  }
  if (options.max_model_len > model.max_positions) {
    throw BadInput("max_model_len {} is past the model's context of {} tokens", options.max_model_len,
                   model.max_positions);
  }
  step.blocks = cache_blocks(options, model, step, card);
  const std::int64_t slots = step.blocks * kBlockTokens;
  if (options.max_model_len > slots) {
    throw BadInput("a KV cache of {:.3g} GiB holds {} tokens, fewer than max_model_len {}",
                   options.kv_cache_gib.value_or(times(slots, model.slot_bytes) / kGib), slots, options.max_model_len);
  }
  return {step, options.max_model_len > 0 ? options.max_model_len : std::min(model.max_positions, slots)};
}

Capacity plan_capacity(const Options& options, const model::Model& model) {
  const at::Device device = model.device();
  return plan_capacity(options, footprint_of(model),
                       device.is_cpu() ? std::nullopt : std::optional(model::memory_of(device)));
}

}  // namespace noria::serve
