#pragma once

#include <deque>
#include <optional>

#include "noria/rollout/lookahead.h"
#include "noria/rollout/schedule.h"

namespace noria::rollout {

// Holds the prompts, and lets one start only if a batch that may train on the served version has a place for it.
class Admission {
 public:
  // Both must outlive this object.
  Admission(const Options& options, const Schedule& schedule)
      : options_(options), schedule_(schedule), lookahead_(options.groups_per_step) {}

  // Wants enough prompts to fill so many request slots at once, and to refill a batch's worth of places.
  void prefetch_for(int slots);
  std::size_t prompts_wanted() const { return prefetch_ - prompts_.size(); }
  bool has_new_prompts() const { return !prompts_.empty(); }
  void add(Prompt prompt);
  // Of a dropped group. It goes first, or slow prompts would be trained less than others.
  void put_back(Prompt prompt) { returned_.push_back(std::move(prompt)); }

  // The prompt that may start now, beside so many live groups.
  std::optional<Prompt> admit(std::int64_t live_groups, Version served, Seconds now);
  bool has_place(std::int64_t live_groups, Version served) const;
  bool may_run_further_ahead(std::int64_t live_groups) const { return lookahead_.has_room(live_groups); }
  void trainer_came(const Lookahead::Visit& visit, Seconds now) { lookahead_.record(visit, now); }

 private:
  const Options& options_;
  const Schedule& schedule_;
  Lookahead lookahead_;
  std::size_t prefetch_ = 0;  // It never falls, so that a prompt which was wanted is still taken.
  std::deque<Prompt> prompts_;
  std::deque<Prompt> returned_;
};

}  // namespace noria::rollout
