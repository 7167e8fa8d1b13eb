#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "noria/run/learner.h"
#include "noria/train/micro_batch_runner.h"
#include "noria/train/optimizer.h"
#include "noria/train/policy.h"

namespace noria::train {

// The learner on Noria's own model and kernels. With several ranks each has one, and all but rank 0 call assist().
class NativeLearner final : public run::Learner {
 public:
  using Folder = std::optional<std::filesystem::path>;

  // Trains what the options say, or goes on with the PEFT folder `adapter`. The KL term compares with the model under
  // the PEFT folder `reference`, or with the model alone. `process_group` is as for Ranks.
  NativeLearner(const std::filesystem::path& folder, TrainerOptions options, const Folder& adapter = std::nullopt,
                const Folder& reference = std::nullopt, const std::string& process_group = "");

  std::int64_t steps() const override { return optimizer_.steps(); }
  metrics::Record compute_gradients(std::span<const rollout::Group> groups,
                                    const std::function<void()>& between) override;
  double sum_logprobs(std::span<const rollout::Group> groups) override;
  metrics::Record update(run::WeightWriter* writer) override;
  std::int64_t route_width() const override { return model_.inventory().route_width; }
  bool trains_adapter() const override { return policy_->adapter() != nullptr; }
  Files adapter_files() override;
  std::vector<MutableTensorView> weights() override { return policy_->weights(); }
  run::LearnerState state() override;
  void restore(std::int64_t steps, std::span<const TensorView> tensors) override;

  // Does this rank's share of whatever rank 0 does, until that calls dismiss().
  void assist();
  void dismiss();

  const Trainables& trainables() const { return policy_->trainables(); }

 private:
  using Tally = MicroBatchRunner::Tally;

  Forest sorted(std::span<const rollout::Group> groups) const;
  Tally run_micro_batches(std::span<const rollout::Group> groups, Forest forest, const std::function<void()>& between);
  std::vector<Tally> sum_gradients(const Tally& own);
  double sum_over_ranks(Forest forest);

  TrainerOptions options_;
  model::Model model_;
  // The starting weights, if the KL term needs them and training changes the model's.
  std::unique_ptr<model::Model> frozen_;
  std::optional<model::Adapter> reference_;
  Ranks ranks_;
  std::unique_ptr<Policy> policy_;
  Optimizer optimizer_;
  MicroBatchRunner runner_;
};

}  // namespace noria::train
