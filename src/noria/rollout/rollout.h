#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "noria/base/time.h"
#include "noria/rollout/batch_source.h"
#include "noria/rollout/options.h"
#include "noria/rollout/types.h"

namespace noria::rollout {

// Turns prompts into scored batches, on a thread of its own. Any thread may call any method.
//
// A failure is final: every waiter wakes, and the calls that feed, score, take or generate throw an Error that names
// the first cause. After stop() they return nothing or do nothing, except generate(), which throws.
class Rollout final : public BatchSource {
 public:
  // Throws BadInput for bad options. The server need not be up yet.
  explicit Rollout(Options options);
  Rollout(const Rollout&) = delete;
  Rollout& operator=(const Rollout&) = delete;
  ~Rollout() override;

  // How many prompts add_prompt() accepts now. One more is an error.
  std::size_t prompts_wanted() const;
  void add_prompt(Prompt prompt);

  // With Options::episodes. Empty if the time ran out or the rollout is stopped.
  std::vector<Turn> take_turns(Seconds timeout);
  // Each call of an episode has a number of its own, and several may wait at once. The context follows the group's
  // prompt. Unless it goes on from the last answer, it starts a branch. Only the answers are trained on.
  void continue_episode(GroupId group, int index, int call, Ask ask);
  // Cancels its calls that still wait. With a failure the sample is left out of its group.
  void end_episode(GroupId group, int index, const std::optional<std::string>& failure);

  // Nothing if the time ran out or the rollout is stopped. Several groups may be out for scoring at once.
  std::optional<UnscoredGroup> take_unscored(Seconds timeout);
  // Throws BadInput for a wrong count or an infinite reward.
  void score(GroupId group, Scores scores);
  // In place of score(). The group is left out and its prompt used up, and the next prompt takes its place.
  void fail_scoring(GroupId group);

  // Waits for groups_per_step groups. Nothing after max_steps, after stop(), or if the time ran out.
  std::optional<Batch> next_batch(std::optional<Seconds> timeout) override;
  std::optional<Batch> next_batch() { return next_batch(std::nullopt); }
  // The trainer's weights are now this version. Call it before publishing them and before the next next_batch().
  void set_version(Version version) override;

  // One answer to each ask, in order, from exactly this version, which it waits for even with no asks. It opens up to
  // max_inflight_tasks requests of its own and stays out of the ledger. Throws rather than omit a prompt, and NotFound
  // if the server has gone past the version.
  // While it waits it calls `heartbeat` ten times a second on the caller's thread, which may throw to give up.
  // Calls with different values of `turn` sample independently.
  std::vector<Answer> generate(std::vector<Ask> asks, Version version, double temperature,
                               const std::function<void()>& heartbeat = {}, std::size_t turn = 0);

  // Settled once the rollout has ended.
  Ledger ledger() const;

  // Both cancel the open requests. Only the first of these calls counts.
  void fail(const std::string& reason);
  void stop();
  bool stopped() const override;  // By stop() or by a failure.

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace noria::rollout
