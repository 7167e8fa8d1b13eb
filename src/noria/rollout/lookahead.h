#pragma once

#include <cstdint>

#include "noria/base/time.h"

namespace noria::rollout {

// How far generation runs ahead of the trainer. Running as far as max_staleness allows would give a slow trainer only
// the stalest samples, so the limit starts at one batch, grows when the trainer starves and shrinks when groups are
// left over.
class Lookahead {
 public:
  // What the trainer met when it came for a batch.
  struct Visit {
    bool starved = false;           // Too few groups were ready.
    std::int64_t spare_groups = 0;  // Still ready after it took its own.
    Seconds slack{};                // How long the batch had been ready.
  };

  explicit Lookahead(std::int64_t groups_per_step) : batch_(groups_per_step), limit_(groups_per_step) {}

  // Asked when nothing else keeps another group from starting. `behind` says that the trainer's version is not
  // served yet.
  bool admits(std::int64_t live_groups, bool behind, Seconds now);
  bool has_room(std::int64_t live_groups) const { return live_groups < limit_; }

  void record(const Visit& visit, Seconds now);

 private:
  std::int64_t batch_;
  std::int64_t limit_;
  bool held_back_ = false;  // Since the last visit.
  bool first_visit_ = true;
  int calm_visits_ = 0;
  std::int64_t least_spare_ = 0;  // Over those visits.
  Seconds last_visit_{};
  Seconds await_version_until_{};
};

}  // namespace noria::rollout
