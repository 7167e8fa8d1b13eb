#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "noria/train/optimizer.h"
#include "noria/train/policy.h"
#include "noria/train/row_runner.h"

namespace noria::train {

// Turns scored groups into updates. For one thread at a time, except where noted. With several ranks, each has a
// trainer: rank 0 is used as if it were alone, and the others call assist().
class Trainer {
 public:
  // Trains what the options say, or goes on with the PEFT folder `adapter`. `process_group` is as for Ranks.
  Trainer(const std::filesystem::path& folder, TrainerOptions options,
          const std::optional<std::filesystem::path>& adapter = std::nullopt, const std::string& process_group = "");

  // Sets the gradients to those of these groups' loss. `between_rows` may throw to give up.
  metrics::Record compute_gradients(std::span<const rollout::Group> groups,
                                    const std::function<void()>& between_rows = {});
  metrics::Record update();

  // Writes the policy and the optimizer's moments to a folder, which appears only when it is whole.
  void save_checkpoint(const std::filesystem::path& folder);
  // The trained tensors and their moments. Another thread may call it during anything but update().
  void write_state(const ByteSink& sink) { gather_state(true).write(sink); }
  // Continues from what write_state() wrote, with any number of ranks. It comes before the policy is connected.
  void restore(const Safetensors& state);

  // Does this rank's share of whatever rank 0 does, until that calls dismiss().
  void assist();
  void dismiss();

  std::int64_t steps() const { return optimizer_.steps(); }
  Policy& policy() { return *policy_; }

 private:
  Forest sorted(std::span<const rollout::Group> groups) const;
  RowRunner::Tally run_rows(std::span<const rollout::Group> groups, Forest forest,
                            const std::function<void()>& between_rows);
  std::vector<RowRunner::Tally> sum_gradients(const RowRunner::Tally& own);
  OptimizerState gather_state(bool with_values);
  void scatter_state(const Safetensors* state);

  TrainerOptions options_;
  model::Model model_;
  // The starting weights, if the KL term needs them and training changes the model's.
  std::unique_ptr<model::Model> frozen_;
  Ranks ranks_;
  std::unique_ptr<Policy> policy_;
  Optimizer optimizer_;
  RowRunner rows_;
};

}  // namespace noria::train
