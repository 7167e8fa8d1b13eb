#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "noria/model/model.h"
#include "noria/rollout/batch.h"
#include "noria/train/options.h"
#include "noria/train/policy.h"

namespace noria::train {

// Turns scored groups into updates. For one thread at a time.
class Trainer {
 public:
  // Trains what the options say, or goes on with the PEFT folder `adapter`.
  Trainer(const std::filesystem::path& folder, TrainerOptions options,
          const std::optional<std::filesystem::path>& adapter = std::nullopt);

  // Sets the gradients to those of these groups' loss. `between_rows` may throw to give up.
  metrics::Record compute_gradients(std::span<const rollout::Group> groups,
                                    const std::function<void()>& between_rows = {});
  metrics::Record update();

  // Writes the policy and the optimizer's state to a folder, which appears only when it is whole.
  void save_checkpoint(const std::filesystem::path& folder) const;
  // Continues from what Optimizer::write_state() wrote. It comes before the policy is connected.
  void restore(const Safetensors& state);

  std::int64_t steps() const { return optimizer_.steps(); }
  const Optimizer& optimizer() const { return optimizer_; }
  Policy& policy() { return *policy_; }

 private:
  TrainerOptions options_;
  model::Model model_;
  std::unique_ptr<Policy> policy_;
  Optimizer optimizer_;
};

}  // namespace noria::train
