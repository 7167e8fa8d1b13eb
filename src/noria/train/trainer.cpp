#include "noria/train/trainer.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/base/time.h"
#include "noria/model/pass.h"
#include "noria/model/peft.h"
#include "noria/train/loss.h"
#include "noria/train/packing.h"
#include "noria/train/step_metrics.h"

namespace noria::train {
namespace {

std::unique_ptr<Policy> make_policy(model::Model& model, const std::filesystem::path& folder,
                                    const TrainerOptions& options,
                                    const std::optional<std::filesystem::path>& adapter) {
  if (adapter)
    return lora_policy(model, model::from_peft(model::read_peft_folder(*adapter), model), options.model_name);
  if (!options.lora) return full_policy(model, folder);
  return lora_policy(model, model::new_adapter(model, *options.lora, options.seed), options.model_name);
}

void check_vocabulary(const Tokens& tokens, std::int64_t vocab_size) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size)
      throw BadInput("token id {} is outside the vocabulary of {}", token, vocab_size);
  }
}

}  // namespace

Trainer::Trainer(const std::filesystem::path& folder, TrainerOptions options,
                 const std::optional<std::filesystem::path>& adapter)
    : options_(std::move(options)),
      model_(folder, options_.model),
      policy_(make_policy(model_, folder, options_, adapter)),
      optimizer_(policy_->trained(), options_.optimizer) {}

metrics::Record Trainer::compute_gradients(std::span<const rollout::Group> groups,
                                           const std::function<void()>& between_rows) {
  const Stopwatch whole;
  std::int64_t step_tokens = 0;
  for (const rollout::Group& group : groups) {
    check_vocabulary(group.prompt, model_.config().vocab_size);
    for (const rollout::Sample& sample : group.samples) {
      check_vocabulary(sample.tokens, model_.config().vocab_size);
      for (const rollout::Insertion& inserted : sample.insertions) {
        check_vocabulary(inserted.tokens, model_.config().vocab_size);
      }
      step_tokens += std::ssize(sample.tokens);
    }
  }
  const std::vector<Row> rows = pack(groups, options_.token_budget);

  optimizer_.zero_grad();
  GrpoLoss loss(model_, policy_->adapter(), options_.loss, step_tokens);
  double forward_s = 0, forwarded = 0, trained = 0, samples = 0, longest = 0;
  for (const Row& row : rows) {
    if (between_rows) between_rows();
    const std::int64_t tokens = std::ssize(row.layout.tokens);
    const Stopwatch forward;
    model::Pass pass(model_, row.layout, model::all_rows(policy_->adapter(), tokens));
    const at::Tensor hidden = pass.forward(options_.gradient_checkpointing);
    forward_s += forward.seconds();
    pass.backward(loss.backward(hidden, row.targets));
    forwarded += static_cast<double>(tokens);
    longest = std::max(longest, static_cast<double>(tokens));
    trained += static_cast<double>(row.targets.size());
    samples += static_cast<double>(row.samples);
  }

  metrics::Record record = loss.metrics();
  const auto row_count = static_cast<double>(rows.size());
  record["batch/microbatches_per_step"] = row_count;
  record["batch/forwarded_tokens_per_step"] = forwarded;
  record["batch/trained_tokens_per_step"] = trained;
  record["batch/samples_with_signal"] = samples;
  if (!rows.empty()) {
    record["batch/samples_per_row"] = samples / row_count;
    record["batch/row_tokens_mean"] = forwarded / row_count;
    record["batch/row_tokens_max"] = longest;
    record["batch/row_fill_frac"] = forwarded / row_count / static_cast<double>(options_.token_budget);
  }
  if (model_.device().is_cpu()) record.merge(host_memory_metrics());
  record["perf/fwd_s"] = forward_s;
  record["perf/fwd_bwd_s"] = whole.seconds();
  return record;
}

metrics::Record Trainer::update() {
  const Stopwatch whole;
  metrics::Record record = optimizer_.step();
  policy_->apply_update();
  record["perf/optimizer_s"] = whole.seconds();
  return record;
}

void Trainer::save_checkpoint(const std::filesystem::path& folder) const {
  const auto partial = folder.parent_path() / fmt::format(".{}.partial", folder.filename().string());
  std::filesystem::remove_all(partial);
  policy_->save(partial);
  optimizer_.save(partial / "optimizer.safetensors");
  std::filesystem::remove_all(folder);
  std::filesystem::rename(partial, folder);
}

void Trainer::restore(const Safetensors& state) {
  optimizer_.restore(state);
  policy_->apply_update();
}

}  // namespace noria::train
