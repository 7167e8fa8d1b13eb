#include "noria/serve/capacity.h"

#include <algorithm>
#include <cmath>

#include "noria/base/error.h"

namespace noria::serve {
namespace {

constexpr double kGib = 1 << 30;
// The driver's context, the libraries' workspaces, and what the allocator loses between tensors.
constexpr double kRuntimeBytes = kGib;
// On the host, the part of the free memory that caches take. A trainer has yet to allocate most of what it needs.
constexpr double kHostShare = 1.0 / 3;
// A full batch on the host is seldom longer, and blocks that go unused still cost bookkeeping.
constexpr std::int64_t kLongOnHost = 8192;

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

// The other replicas may not have loaded their weights yet.
double host_bytes(const Options& options, const Footprint& model, const model::Memory& host) {
  const double others = std::min(times(options.colocated_replicas - 1, model.weight_bytes), host.free / 2);
  const double share = kHostShare * (host.free - others) / static_cast<double>(options.colocated_replicas);
  // A context that was asked for outranks the share, beside as much again for any states.
  const double context = times(options.max_model_len + kBlockTokens, model.slot_bytes);
  return std::max(share, std::min(model.state_bytes > 0 ? 2 * context : context, host.free));
}

// Recurrent states take up to half of the cache, and limit the batch. Returns their bytes.
double plan_states(const Footprint& model, double cache_bytes, SchedulerOptions& step) {
  if (model.state_bytes == 0) return 0;
  const double fit = cache_bytes / 2 / static_cast<double>(model.state_bytes);
  const auto states = static_cast<std::int64_t>(std::min(fit, times(2, step.max_sequences)));
  if (states < 2) {
    throw BadInput("a KV cache of {:.3g} GiB is too small for this model's recurrent states, which need {:.3g} GiB",
                   cache_bytes / kGib, times(4, model.state_bytes) / kGib);
  }
  step.max_sequences = std::min(step.max_sequences, states - (states + 3) / 4);
  step.snapshots = states - step.max_sequences;
  return times(states, model.state_bytes);
}

// Past this many, blocks would only cost bookkeeping.
double useful_blocks(const Options& options, const Footprint& model, std::int64_t sequences, bool is_host) {
  const auto blocks = [](std::int64_t count, std::int64_t length) { return times(count, length / kBlockTokens + 1); };
  if (options.kv_cache_gib) return blocks(4 * sequences, model.max_positions);
  const std::int64_t length = options.max_model_len > 0 ? options.max_model_len : model.max_positions;
  if (!is_host) return blocks(sequences, length);
  return std::max(blocks(sequences, std::min(length, kLongOnHost)), blocks(4, length));
}

void plan_cache(const Options& options, const Footprint& model, const model::Memory& memory, bool is_host,
                SchedulerOptions& step) {
  const double bytes = options.kv_cache_gib ? *options.kv_cache_gib * kGib
                       : is_host            ? host_bytes(options, model, memory)
                                            : spare_bytes(options, model, step, memory);
  const double block_bytes = times(kBlockTokens, model.slot_bytes);
  if (!(bytes >= block_bytes)) {
    throw BadInput("a KV cache of {} GiB does not hold one block of this model", bytes / kGib);
  }
  const double state_bytes = plan_states(model, bytes, step);
  const double blocks = std::floor(
      std::min((bytes - state_bytes) / block_bytes, useful_blocks(options, model, step.max_sequences, is_host)));
  if (blocks < 1) throw BadInput("a KV cache of {} GiB holds no block beside the recurrent states", bytes / kGib);
  if (!is_host && blocks * block_bytes + state_bytes > memory.free) {
    throw BadInput("a KV cache of {} GiB does not fit the {:.1f} GiB that are free on the device", bytes / kGib,
                   memory.free / kGib);
  }
  step.blocks = static_cast<std::int64_t>(blocks);
}

}  // namespace

Capacity plan_capacity(const Options& options, const Footprint& model, const model::Memory& memory, bool is_host) {
  SchedulerOptions step{.max_sequences = options.max_num_seqs.value_or(is_host ? 128 : 256),
                        .max_step_tokens = options.max_num_batched_tokens.value_or(is_host ? 512 : 4096)};
  if (step.max_sequences < 1 || step.max_step_tokens < 1) {
    throw BadInput("max_num_seqs and max_num_batched_tokens must be at least 1");
  }
  if (options.colocated_replicas < 1) throw BadInput("colocated_replicas must be at least 1");
  if (!(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1)) {
    throw BadInput("gpu_memory_utilization must be above 0 and at most 1, not {}", options.gpu_memory_utilization);
  }
  if (options.max_model_len > model.max_positions) {
    throw BadInput("max_model_len {} is past the model's context of {} tokens", options.max_model_len,
                   model.max_positions);
  }
  plan_cache(options, model, memory, is_host, step);
  const std::int64_t slots = step.blocks * kBlockTokens;
  if (options.max_model_len > slots) {
    throw BadInput("a KV cache of {:.3g} GiB holds {} tokens, fewer than max_model_len {}",
                   options.kv_cache_gib.value_or(times(slots, model.slot_bytes) / kGib), slots, options.max_model_len);
  }
  return {step, options.max_model_len > 0 ? options.max_model_len : std::min(model.max_positions, slots)};
}

Capacity plan_capacity(const Options& options, const Footprint& model, c10::Device device) {
  return plan_capacity(options, model, model::memory_of(device), device.is_cpu());
}

}  // namespace noria::serve
