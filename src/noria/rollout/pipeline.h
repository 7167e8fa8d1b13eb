#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/rollout/admission.h"
#include "noria/rollout/attempts.h"
#include "noria/rollout/batcher.h"
#include "noria/rollout/completion.h"
#include "noria/rollout/episodes.h"
#include "noria/rollout/inflight_limit.h"
#include "noria/rollout/interval_metrics.h"
#include "noria/rollout/scoring.h"

namespace noria::rollout {

// Passes each group from Admission through its requests and Scoring to the Batcher, and enters every move in the
// Ledger. It has no sockets, clock or lock; Rollout adds those.
class Pipeline {
 public:
  struct Cancellation {
    std::vector<SampleKey> open_requests;
    std::string reason;
  };

  // The options must be valid and outlive this object. Whatever they say, at most `sockets` requests are open.
  explicit Pipeline(const Options& options, int sockets = InflightLimit::kMost);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  std::size_t prompts_wanted() const { return admission_.prompts_wanted(); }
  void add_prompt(Prompt prompt) { admission_.add(std::move(prompt)); }

  // The request to send now to the `served` version, which must never decrease or exceed the trainer's.
  std::optional<Task> next_task(Version served, Seconds now);
  // Ignores a cancelled request. Throws BadInput if the server refused it.
  void finish(SampleKey key, Outcome outcome, Seconds now);
  // The groups dropped, and the episodes ended with a request open, since the last call.
  std::vector<Cancellation> take_cancellations() { return std::exchange(cancellations_, {}); }

  // The replicas that are up, or none if that is not known.
  void observe(std::span<const ReplicaLoad> replicas, Seconds now);
  const InflightLimit& limit() const { return limit_; }

  // With Options::episodes. The last two ignore an episode that has ended or been abandoned.
  bool has_turns() const { return episodes_.has_turns(); }
  std::vector<Turn> take_turns() { return episodes_.take_turns(); }
  void continue_episode(SampleKey key, Ask ask);
  void end_episode(SampleKey key, const std::optional<std::string>& failure, Seconds now);

  std::optional<UnscoredGroup> take_unscored(Seconds now) { return scoring_.take(now); }
  void score(GroupId id, Scores scores, Seconds now);
  void fail_scoring(GroupId id, Seconds now);

  // The trainer counts as waiting from the first call until one gives a batch.
  std::optional<Batch> take_batch(Seconds now);
  void set_version(Version version);
  Version version() const { return schedule_.version(); }
  bool finished() const { return schedule_.finished(); }

  // Throws if the trainer has waited stall_timeout with no request to wait for.
  void check_stall(Seconds now) const;

  Ledger ledger() const;

 private:
  // The trainer's wait for a batch.
  struct Wait {
    Seconds since{};
    bool starved = false;
  };

  bool admit(Version served, Seconds now);
  void note_standstill(Version served, Seconds now);
  void add_turn(LiveGroup& group, SampleKey key, Sample turn);
  void cancel(const std::vector<SampleKey>& keys, std::string reason);
  void leave_out(SampleKey key, const std::string& cause);
  void finish_sample(LiveGroup& group, Seconds now);
  void drop(GroupId id);
  Batch hand_over(std::span<const GroupId> ids, Seconds now);

  const Options& options_;
  Schedule schedule_{options_};
  LiveGroups groups_;
  Admission admission_{options_, schedule_};
  Attempts attempts_{options_};
  InflightLimit limit_;
  Episodes episodes_;
  Scoring scoring_{options_, groups_};
  Batcher batcher_{options_, schedule_, groups_};
  IntervalMetrics metrics_{options_.start_version};
  Ledger ledger_ = options_.start_ledger.settled();  // Without what is pending or open, which ledger() counts.

  std::vector<Cancellation> cancellations_;
  std::vector<std::int64_t> failed_prompts_;  // Since the last batch.
  std::optional<Wait> wait_;
  Seconds last_progress_{};
};

}  // namespace noria::rollout
