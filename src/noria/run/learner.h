#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "noria/metrics/record.h"
#include "noria/rollout/batch.h"
#include "noria/weights/checkpoint.h"

namespace noria::run {

class Shards;

// Changes Learner::weights(), whose tensors it knows by their places. Threads may write parts that do not overlap.
class WeightWriter {
 public:
  virtual ~WeightWriter() = default;

  // Overwrites elements from `first` on.
  virtual void write(std::size_t tensor, std::size_t first, Bytes values) = 0;
  // The same for single elements, at rising positions.
  virtual void write_at(std::size_t tensor, std::span<const std::int64_t> positions, Bytes values) = 0;
};

// In fp32 on the host: NAME, NAME.exp_avg and NAME.exp_avg_sq for each trained tensor, whatever the number of ranks.
// They may be the learner's own, and are then valid only until its next update.
struct LearnerState {
  std::vector<TensorView> tensors;
  std::shared_ptr<const void> owner;
};

// The arithmetic of a run. Only its shards() know of buckets. For one thread at a time, except where noted.
// With several ranks, this is rank 0's, and it is used as if it were alone.
class Learner {
 public:
  virtual ~Learner() = default;

  // The updates so far. Any thread may call it.
  virtual std::int64_t steps() const = 0;
  // Sets the gradients to those of these groups' loss. Its metrics include batch/forwarded_tokens_per_step and
  // batch/trained_tokens_per_step. It calls `between` before each micro-batch, which may throw to give up.
  virtual metrics::Record compute_gradients(std::span<const rollout::Group> groups,
                                            const std::function<void()>& between) = 0;
  // The sum of the logprobs of the tokens that compute_gradients() would train on. The gradients stay as they are.
  virtual double sum_logprobs(std::span<const rollout::Group> groups) = 0;
  // One step of the optimizer. With a writer, weights() change only through that. Throws NotFinite, with nothing
  // changed, if the gradient is not finite or a weight might not be afterwards.
  virtual metrics::Record update(WeightWriter* writer) = 0;

  // For routing replay: how many experts it wants to know of each token, which is all that the token goes to in all
  // layers, or else 0. Any thread may call it.
  virtual std::int64_t route_width() const { return 0; }

  virtual bool trains_adapter() const = 0;
  // If it does, the files of a PEFT folder.
  virtual Files adapter_files() = 0;
  // If it does not, the tensors of the model's checkpoint as they are now, in host memory that lasts as long as the
  // learner. They are exactly the weights of its forward pass.
  virtual std::vector<MutableTensorView> weights() = 0;
  // Null unless each rank holds only a part of those weights. Then weights() and state() gather a copy, which lasts
  // until the next update, and update() takes no writer.
  virtual Shards* shards() { return nullptr; }

  // Another thread may call it during anything but update().
  virtual LearnerState state() = 0;
  // Continues from a state(). Throws Corrupt if the tensors are not this learner's.
  virtual void restore(std::int64_t steps, std::span<const TensorView> tensors) = 0;
};

}  // namespace noria::run
