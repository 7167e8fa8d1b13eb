#include "noria/train/trainer.h"

#include <spdlog/spdlog.h>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/base/time.h"
#include "noria/model/peft.h"
#include "noria/train/group_words.h"

namespace noria::train {
namespace {

using Order = Ranks::Order;

std::unique_ptr<Policy> make_policy(model::Model& model, const std::filesystem::path& folder,
                                    const TrainerOptions& options, const std::optional<std::filesystem::path>& adapter,
                                    Ranks& ranks) {
  if (adapter)
    return lora_policy(model, model::from_peft(model::read_peft_folder(*adapter), model), options.model_name);
  if (!options.lora) return full_policy(model, folder, ranks);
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
                 const std::optional<std::filesystem::path>& adapter, const std::string& process_group)
    : options_(std::move(options)),
      model_(folder, options_.model),
      frozen_(options_.loss.beta != 0 && !options_.lora && !adapter
                  ? std::make_unique<model::Model>(folder, options_.model)
                  : nullptr),
      ranks_(process_group),
      policy_(make_policy(model_, folder, options_, adapter, ranks_)),
      optimizer_(policy_->trainables(), options_.optimizer, ranks_),
      rows_(model_, policy_->adapter(), frozen_ ? *frozen_ : model_, options_) {}

Forest Trainer::sorted(std::span<const rollout::Group> groups) const {
  const std::int64_t vocabulary = model_.config().vocab_size;
  for (const rollout::Group& group : groups) {
    check_vocabulary(group.prompt, vocabulary);
    for (const rollout::Sample& sample : group.samples) {
      check_vocabulary(sample.tokens, vocabulary);
      for (const rollout::Insertion& inserted : sample.insertions) check_vocabulary(inserted.tokens, vocabulary);
    }
  }
  // The KL term pulls on samples without an advantage too.
  return sort_samples(groups, options_.loss.beta != 0);
}

metrics::Record Trainer::compute_gradients(std::span<const rollout::Group> groups,
                                           const std::function<void()>& between_rows) {
  const Stopwatch whole;
  Forest forest = sorted(groups);
  RowRunner::Tally own;
  // The sum is an order of its own, so that giving up between rows leaves the other ranks ready for any next one.
  {
    const auto turn = ranks_.lead(Order::kRunRows);
    if (ranks_.count() > 1) ranks_.from_leader(to_words(groups));
    own = run_rows(groups, std::move(forest), between_rows);
  }
  metrics::Record record = rows_.metrics(sum_gradients(own));
  record["perf/fwd_bwd_s"] = whole.seconds();
  return record;
}

RowRunner::Tally Trainer::run_rows(std::span<const rollout::Group> groups, Forest forest,
                                   const std::function<void()>& between_rows) {
  policy_->trainables().gradient.zero_();
  return rows_.run(groups, std::move(forest), ranks_.rank(), ranks_.count(), between_rows);
}

std::vector<RowRunner::Tally> Trainer::sum_gradients(const RowRunner::Tally& own) {
  const auto turn = ranks_.lead(Order::kSumGradients);
  ranks_.sum(policy_->trainables().gradient);
  return ranks_.from_each(own);
}

metrics::Record Trainer::update() {
  const Stopwatch whole;
  policy_->prepare_update();
  const auto turn = ranks_.lead(Order::kUpdate);
  metrics::Record record = optimizer_.step();
  policy_->apply_update();
  record["perf/optimizer_s"] = whole.seconds();
  return record;
}

OptimizerState Trainer::gather_state(bool with_values) {
  // Rank 0 has all of an adapter's state, and so can save it even after another rank has died.
  if (policy_->adapter() != nullptr) return optimizer_.gather(with_values);
  const auto turn = ranks_.lead(with_values ? Order::kGatherState : Order::kGatherMoments);
  return optimizer_.gather(with_values);
}

void Trainer::save_checkpoint(const std::filesystem::path& folder) {
  const OptimizerState moments = gather_state(false);
  const auto partial = folder.parent_path() / fmt::format(".{}.partial", folder.filename().string());
  std::filesystem::remove_all(partial);
  policy_->save(partial);
  write_file(partial / "optimizer.safetensors", [&](const ByteSink& sink) { moments.write(sink); });
  std::filesystem::remove_all(folder);
  std::filesystem::rename(partial, folder);
}

void Trainer::restore(const Safetensors& state) {
  optimizer_.check(state);
  scatter_state(&state);
}

void Trainer::scatter_state(const Safetensors* state) {
  policy_->prepare_update();
  const auto turn = ranks_.lead(Order::kRestore);
  optimizer_.scatter(state);
  policy_->apply_update();
}

void Trainer::assist() {
  RowRunner::Tally own;
  while (true) {
    switch (const Order order = ranks_.follow()) {
      case Order::kNone:
        break;
      case Order::kRunRows: {
        const std::vector<rollout::Group> groups = from_words(ranks_.from_leader({}));
        own = run_rows(groups, sorted(groups), {});
        break;
      }
      case Order::kSumGradients:
        sum_gradients(own);
        break;
      case Order::kUpdate:
        try {
          update();
        } catch (const NotFinite& error) {
          spdlog::debug("rank 0 has this error too, and may want a checkpoint: {}", error.what());
        }
        break;
      case Order::kGatherMoments:
      case Order::kGatherState:
        gather_state(order == Order::kGatherState);
        break;
      case Order::kRestore:
        scatter_state(nullptr);
        break;
      case Order::kLeave:
        return;
    }
  }
}

void Trainer::dismiss() { const auto turn = ranks_.lead(Order::kLeave); }

}  // namespace noria::train
