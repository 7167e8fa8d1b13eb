#include "noria/serve/native_runner.h"

#include "noria/model/fused/decode_graphs.h"
#include "noria/model/host_weights.h"
#include "noria/model/pass.h"
#include "noria/model/peft.h"
#include "noria/model/tensors.h"
#include "noria/serve/batch_sampler.h"

namespace noria::serve {
namespace {

struct NativeAdapter : LoadedAdapter {
  explicit NativeAdapter(model::Adapter loaded) : weights(std::move(loaded)) { rank = weights.options.r; }

  model::Adapter weights;
};

void add_rows(std::vector<model::AdapterRange>& ranges, const LoadedAdapter* loaded, std::int64_t first,
              std::int64_t rows) {
  if (loaded == nullptr) return;
  const model::Adapter* adapter = &static_cast<const NativeAdapter*>(loaded)->weights;
  if (!ranges.empty() && ranges.back().adapter == adapter) {
    ranges.back().rows += rows;
  } else {
    ranges.push_back({adapter, first, rows});
  }
}

Footprint footprint_of(const model::Model& model) {
  const model::Config& config = model.config();
  constexpr std::int64_t kFloat = sizeof(float);
  Footprint footprint{.max_positions = config.max_positions,
                      .slot_bytes = model::Cache::slot_bytes(model),
                      .token_bytes = model::Pass::token_bytes(model, model::Pass::Keep::kNothing),
                      // As the head writes them, in fp32, and once more for the sampler to work in.
                      .sequence_bytes = 3 * kFloat * config.vocab_size,
                      .state_bytes = model::Cache::cell_bytes(model)};
  for (const auto& [name, parameter] : model.parameters()) {
    footprint.weight_bytes += static_cast<std::int64_t>(parameter.value.nbytes());
  }
  // In fp32, and cast to bf16.
  for (const model::Linear& linear : model.linears()) {
    footprint.rank_bytes += (kFloat + kFloat / 2) * (linear.weight->value.size(0) + linear.weight->value.size(1));
  }
  return footprint;
}

class NativeRunner : public ModelRunner {
 public:
  NativeRunner(const std::filesystem::path& folder, const Options& options)
      : model_(folder, options.model),
        capacity_(plan_capacity(options, footprint_of(model_), model_.device())),
        cache_(model_, capacity_.blocks * kBlockTokens, capacity_.max_sequences + capacity_.snapshots.value_or(0)),
        arena_(model_.device()) {
    if (model::DecodeGraphs::suits(model_)) {
      graphs_.emplace(model_, cache_, capacity_.max_sequences, capacity_.max_model_len);
    }
  }

  ModelCard card() const override {
    const at::ScalarType type = model_.embedding().value.scalar_type();
    return {.engine = "builtin",
            .dtype = type == at::kBFloat16 ? "torch.bfloat16"
                     : type == at::kHalf   ? "torch.float16"
                                           : "torch.float32",
            .vocab_size = model_.config().vocab_size,
            .eos_tokens = model_.config().eos_tokens,
            .route_width = model_.inventory().route_width};
  }

  const Capacity& capacity() const override { return capacity_; }

  std::shared_ptr<const LoadedAdapter> load_adapter(const Files& files) override {
    return std::make_shared<const NativeAdapter>(model::from_peft(files, model_));
  }

  void run(const Plan& plan, std::span<const LoadedAdapter* const> adapters) override {
    std::vector<model::AdapterRange> token_adapters;
    model::Outputs outputs;
    for (std::size_t i = 0; i < plan.entries.size(); ++i) {
      const AttentionSpan& span = plan.layout.spans[i];
      add_rows(token_adapters, adapters[i], span.first_query, span.queries);
      for (std::int64_t back = plan.entries[i].outputs(); back > 0; --back) {
        add_rows(outputs.adapters, adapters[i], std::ssize(outputs.tokens), 1);
        outputs.tokens.push_back(span.first_query + span.queries - back);
      }
    }
    logits_ = forward(plan, std::move(token_adapters), outputs);
  }

  bool is_asynchronous() const override { return model_.portable() != nullptr; }

  std::vector<std::optional<Sampled>> sample(std::span<const SampleRequest> requests,
                                             std::span<const std::int64_t> rows) override {
    at::Tensor logits = std::exchange(logits_, {});
    if (std::ssize(rows) > logits.size(0)) logits = logits.index_select(0, model::to_tensor(rows, logits.device()));
    return sample_batch(model_, logits, requests);
  }

  std::vector<std::int16_t> routes(std::span<const std::int64_t> slots) const override {
    const at::Tensor rows = cache_.routes().index_select(0, model::to_tensor(slots, model_.device())).cpu();
    return {rows.const_data_ptr<std::int16_t>(), rows.const_data_ptr<std::int16_t>() + rows.numel()};
  }

  std::vector<MutableTensorView> stored_weights() override { return host_weights_.emplace(model_).views(); }

  void take_changes(const Patch& patch) override {
    for (std::size_t i = 0; host_weights_->is_copy() && i < host_weights_->views().size(); ++i) {
      host_weights_->upload(i, patch.positions(host_weights_->views()[i]));
    }
  }

 private:
  // Returns the outputs' logits, which are valid until the next step, or undefined if there are none.
  at::Tensor forward(const Plan& plan, std::vector<model::AdapterRange> adapters, const model::Outputs& outputs) {
    for (const SlotCopy& copy : plan.copies) cache_.copy_slots(copy.from, copy.to, copy.count);
    for (const SlotCopy& copy : plan.state_copies) cache_.copy_cell(copy.from, copy.to);
    if (graphs_ && outputs.tokens.size() == plan.layout.tokens.size() &&
        plan.entries.size() == plan.layout.tokens.size()) {
      if (at::Tensor logits = graphs_->logits(plan.layout, adapters); logits.defined()) return logits;
    }
    std::vector<std::int64_t> cells;
    cells.reserve(plan.states.size());
    for (const Plan::State& state : plan.states) cells.push_back(state.cell);
    model::Pass pass(model_,
                     pass_inputs(model_, plan.layout, std::move(adapters), outputs, model::Attention::Use::kServing,
                                 {.cells = cells}),
                     arena_);
    const at::Tensor hidden = pass.serve(cache_);
    for (const auto& [cell, snapshot] : plan.states) {
      if (snapshot) cache_.copy_cell(cell, *snapshot);
    }
    return outputs.tokens.empty() ? at::Tensor() : model::Head(model_, hidden, outputs.adapters, arena_).logits();
  }

  model::Model model_;
  Capacity capacity_;
  model::Cache cache_;
  model::Arena arena_;
  std::optional<model::DecodeGraphs> graphs_;
  std::optional<model::HostWeights> host_weights_;
  at::Tensor logits_;
};

}  // namespace

std::unique_ptr<ModelRunner> make_native_runner(const std::filesystem::path& folder, const Options& options) {
  return std::make_unique<NativeRunner>(folder, options);
}

}  // namespace noria::serve
