#include "noria/train/native_learner.h"

#include <spdlog/spdlog.h>

#include "noria/base/error.h"
#include "noria/model/peft.h"
#include "noria/run/group_words.h"

namespace noria::train {
namespace {

using Order = Ranks::Order;

std::optional<model::Adapter> read_adapter(const NativeLearner::Folder& folder, const model::Model& model) {
  return folder ? std::optional(model::from_peft(model::read_peft_folder(*folder), model)) : std::nullopt;
}

std::unique_ptr<Policy> make_policy(model::Model& model, const TrainerOptions& options,
                                    std::optional<model::Adapter> adapter, Ranks& ranks) {
  if (adapter) return lora_policy(model, std::move(*adapter));
  if (!options.lora) return full_policy(model, ranks);
  return lora_policy(model, model::new_adapter(model, *options.lora, options.seed));
}

void check_vocabulary(const Tokens& tokens, std::int64_t vocab_size) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size)
      throw BadInput("token id {} is outside the vocabulary of {}", token, vocab_size);
  }
}

}  // namespace

NativeLearner::NativeLearner(const std::filesystem::path& folder, TrainerOptions options, const Folder& adapter,
                             const Folder& reference, const std::string& process_group)
    : options_(std::move(options)),
      model_(folder, options_.model),
      frozen_(options_.loss.beta != 0 && !options_.lora && !adapter
                  ? std::make_unique<model::Model>(folder, options_.model)
                  : nullptr),
      reference_(read_adapter(options_.loss.beta != 0 ? reference : std::nullopt, model_)),
      ranks_(process_group),
      policy_(make_policy(model_, options_, read_adapter(adapter, model_), ranks_)),
      optimizer_(policy_->trainables(), options_.optimizer, ranks_),
      runner_(model_, policy_->adapter(), frozen_ ? *frozen_ : model_, reference_ ? &*reference_ : nullptr, options_) {}

Forest NativeLearner::sorted(std::span<const rollout::Group> groups) const {
  const std::int64_t vocabulary = model_.config().vocab_size;
  for (const rollout::Group& group : groups) {
    check_vocabulary(group.prompt, vocabulary);
    for (const rollout::Sample& sample : group.samples) {
      check_vocabulary(sample.tokens, vocabulary);
      for (const Tokens& candidates : sample.candidates) check_vocabulary(candidates, vocabulary);
      for (const rollout::Insertion& inserted : sample.insertions) check_vocabulary(inserted.tokens, vocabulary);
    }
  }
  // The KL term pulls on samples without an advantage too.
  return run::sort_samples(groups, options_.loss.beta != 0);
}

metrics::Record NativeLearner::compute_gradients(std::span<const rollout::Group> groups,
                                                 const std::function<void()>& between) {
  Forest forest = sorted(groups);
  Tally own;
  // The sum is an order of its own, so that giving up between micro-batches leaves the other ranks ready for any next
  // one.
  {
    const auto turn = ranks_.lead(Order::kRunMicroBatches);
    if (ranks_.count() > 1) ranks_.from_leader(run::to_words(groups));
    own = run_micro_batches(groups, std::move(forest), between);
  }
  return runner_.metrics(sum_gradients(own));
}

NativeLearner::Tally NativeLearner::run_micro_batches(std::span<const rollout::Group> groups, Forest forest,
                                                      const std::function<void()>& between) {
  policy_->trainables().gradient.zero_();
  return runner_.run_all(groups, std::move(forest), ranks_.rank(), ranks_.count(), between);
}

std::vector<NativeLearner::Tally> NativeLearner::sum_gradients(const Tally& own) {
  const auto turn = ranks_.lead(Order::kSumGradients);
  ranks_.sum(policy_->trainables().gradient);
  return ranks_.from_each(own);
}

double NativeLearner::sum_logprobs(std::span<const rollout::Group> groups) {
  Forest forest = sorted(groups);
  const auto turn = ranks_.lead(Order::kSumLogprobs);
  if (ranks_.count() > 1) ranks_.from_leader(run::to_words(groups));
  return sum_over_ranks(std::move(forest));
}

double NativeLearner::sum_over_ranks(Forest forest) {
  const double own = runner_.sum_logprobs(std::move(forest), ranks_.rank(), ranks_.count());
  double sum = 0;
  for (const std::vector<double>& share : ranks_.from_each({own})) sum += share.front();
  return sum;
}

metrics::Record NativeLearner::update(run::WeightWriter* writer) {
  const auto turn = ranks_.lead(Order::kUpdate);
  metrics::Record record = optimizer_.step();
  policy_->apply_update(writer);
  return record;
}

Files NativeLearner::adapter_files() {
  if (!trains_adapter()) throw Error("this learner has no adapter");
  return model::to_peft(*policy_->adapter(), model_, options_.model_name);
}

run::LearnerState NativeLearner::state() {
  // Rank 0 has all of an adapter's state, and so can save it even after another rank has died.
  if (trains_adapter()) return optimizer_.gather();
  const auto turn = ranks_.lead(Order::kGatherState);
  return optimizer_.gather();
}

void NativeLearner::restore(std::int64_t steps, std::span<const TensorView> tensors) {
  const std::vector<TensorView> by_name = sorted_by_name(tensors);
  if (ranks_.leads()) optimizer_.check(by_name);
  const auto turn = ranks_.lead(Order::kRestore);
  optimizer_.scatter(steps, by_name);
  policy_->apply_update(nullptr);
}

void NativeLearner::assist() {
  Tally own;
  while (true) {
    switch (ranks_.follow()) {
      case Order::kNone:
        break;
      case Order::kRunMicroBatches: {
        const std::vector<rollout::Group> groups = run::from_words(ranks_.from_leader({}));
        own = run_micro_batches(groups, sorted(groups), [] {});
        break;
      }
      case Order::kSumGradients:
        sum_gradients(own);
        break;
      case Order::kSumLogprobs: {
        const std::vector<rollout::Group> groups = run::from_words(ranks_.from_leader({}));
        sum_over_ranks(sorted(groups));
        break;
      }
      case Order::kUpdate:
        try {
          update(nullptr);
        } catch (const run::NotFinite& error) {
          spdlog::debug("rank 0 has this error too, and may want a checkpoint: {}", error.what());
        }
        break;
      case Order::kGatherState:
        state();
        break;
      case Order::kRestore:
        restore(0, {});
        break;
      case Order::kLeave:
        return;
    }
  }
}

void NativeLearner::dismiss() { const auto turn = ranks_.lead(Order::kLeave); }

}  // namespace noria::train
