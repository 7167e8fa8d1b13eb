#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "noria/rollout/attempts.h"
#include "noria/rollout/completion.h"
#include "noria/rollout/inflight_limit.h"
#include "noria/rollout/live_group.h"
#include "noria/rollout/lookahead.h"
#include "noria/rollout/meters.h"
#include "noria/rollout/schedule.h"

namespace noria::rollout {

// Every group from its prompt to its batch. It has no sockets, clock or lock; Rollout adds those.
//
// Two rules keep generated tokens from going stale. A group is admitted only if a batch that may train on its version
// has a place for it. And a batch, which takes the oldest ready groups, waits for a slow group that would otherwise
// lose its last place, unless dropping that group keeps the loss under 1% of all generated tokens.
class Pipeline {
 public:
  struct Cancellation {
    std::vector<SampleKey> open_requests;
    std::string reason;
  };

  // The options must be valid and outlive this object.
  explicit Pipeline(const Options& options);

  std::size_t prompts_wanted() const;
  void add_prompt(Prompt prompt);

  // The request to send now to the `served` version, which must never decrease or exceed the trainer's.
  std::optional<Task> next_task(Version served, Seconds now);
  // Ignores a cancelled request. Throws BadInput if the server refused it.
  void finish(SampleKey key, Outcome outcome, Seconds now);
  // The groups dropped since the last call.
  std::vector<Cancellation> take_cancellations() { return std::exchange(cancellations_, {}); }

  // The replicas that are up, or none if that is not known.
  void observe(std::span<const ReplicaLoad> replicas, Seconds now);
  const InflightLimit& limit() const { return limit_; }

  // With Options::episodes. The last two are for an episode that waits, and ignore one that has been abandoned.
  bool has_turns() const { return !turns_.empty(); }
  std::vector<Turn> take_turns() { return std::exchange(turns_, {}); }
  void continue_episode(SampleKey key, Tokens inserted);
  void end_episode(SampleKey key, const std::optional<std::string>& failure, Seconds now);

  std::optional<UnscoredGroup> take_unscored(Seconds now);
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
  // What happened since the last batch was taken.
  struct Interval {
    std::optional<Seconds> start{};
    std::optional<Seconds> asked_at{};
    bool starved = false;
    std::int64_t generated_tokens = 0;
    std::int64_t retries = 0;
    std::int64_t failed_samples = 0;
    std::int64_t stale_samples = 0;
    std::int64_t failed_scorings = 0;
    std::vector<std::int64_t> failed_prompts{};
  };

  struct OpenRequest {
    Seconds since{};
    double request_seconds_before = 0;
  };

  std::int64_t places(Version served) const;
  bool admit(Version served, Seconds now);
  void note_why_idle(Version served, Seconds now);
  TimedRequest close_request(SampleKey key, std::int64_t tokens, Seconds now);
  void size_prefetch();
  void hand_to_player(Turn::Kind kind, SampleKey key, Tokens sampled = {});
  void leave_out(SampleKey key, const std::string& cause);
  void finish_sample(LiveGroup& group, Seconds now);
  void finish_generating(LiveGroup& group, Seconds now);
  // Null if the group has been dropped meanwhile.
  LiveGroup* out_for_scoring(GroupId id);
  bool masked(const Sample& sample) const { return options_.mask_truncated_completions && sample.truncated; }
  std::vector<LiveGroup*> oldest_first();
  std::int64_t most_tokens_unseen(const LiveGroup& group) const;
  bool worth_waiting_for(std::span<LiveGroup* const> groups) const;
  void drop(LiveGroup& group);
  Batch hand_over(std::vector<LiveGroup> groups, Seconds now);
  std::int64_t count(LiveGroup::Stage stage) const;

  const Options& options_;
  Schedule schedule_;
  Lookahead lookahead_;
  Attempts attempts_;
  InflightLimit limit_;
  std::map<SampleKey, OpenRequest> open_requests_;

  std::size_t prefetch_ = 0;  // It never falls, so that a prompt which was wanted is still taken.
  std::deque<Prompt> prompts_;
  std::deque<Prompt> dropped_prompts_;  // They go again, first, or slow prompts would be trained less than others.
  std::map<GroupId, LiveGroup> groups_;
  GroupId next_id_ = 0;
  std::vector<Cancellation> cancellations_;
  std::vector<Turn> turns_;
  std::set<SampleKey> with_player_;

  Ledger ledger_;                         // Since start_step.
  std::int64_t unseen_stale_tokens_ = 0;  // The most that cancelled requests can have generated.
  Interval interval_;
  Integral request_seconds_;
  Integral backpressure_;
  Integral held_by_limit_;
  Integral held_by_staleness_;
  Integral saturated_;
  VersionLag lag_;
  ReplicaMetrics replica_metrics_;
  Seconds last_progress_{};
};

}  // namespace noria::rollout
