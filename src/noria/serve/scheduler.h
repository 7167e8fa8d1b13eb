#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "noria/model/layout.h"
#include "noria/serve/block_cache.h"

namespace noria::serve {

// Lower ids are older, and are served first.
using SequenceId = std::uint64_t;

struct SchedulerOptions {
  std::int64_t blocks = 0;
  std::int64_t max_sequences = 0;
  std::int64_t max_step_tokens = 0;
};

// One forward pass. Entry i describes layout.spans[i], and entries with the same weights are adjacent.
struct Plan {
  struct Entry {
    SequenceId id;
    // False while part of a long prompt is still to come.
    bool samples;
  };

  std::vector<SlotCopy> copies;
  model::Layout layout;
  std::vector<Entry> entries;
};

// Continuous batching: each step advances every running sequence and fills the rest with waiting prompts. When the
// cache is full, the youngest sequence gives up its blocks and is computed again later. It has no tensors or clock.
class Scheduler {
 public:
  struct Stats {
    std::int64_t running = 0;
    std::int64_t waiting = 0;
    double cache_usage = 0;
    std::int64_t prompt_tokens = 0;
    std::int64_t cached_tokens = 0;
    std::int64_t preemptions = 0;
  };

  explicit Scheduler(const SchedulerOptions& options);

  // The prompt, with all that will be appended to it, must fit the cache.
  void add(SequenceId id, Tokens prompt, Scope scope);
  void remove(SequenceId id);

  // Without `admit_new`, only sequences that have run before go on.
  Plan plan(bool admit_new = true);
  // After the plan's forward pass. Each entry that samples then needs append() or remove().
  void complete(const Plan& plan);
  void append(SequenceId id, Token token) { sequences_.at(id).tokens.push_back(token); }

  // Nothing computed so far is reused. Running sequences go on with what they have, or start again.
  void reset_cache(bool recompute_running);
  void forget(std::uint64_t weights) { cache_.forget(weights); }

  const Tokens& tokens(SequenceId id) const { return sequences_.at(id).tokens; }
  std::int64_t cached_tokens(SequenceId id) const { return sequences_.at(id).cached.value_or(0); }
  Stats stats() const;

 private:
  struct Sequence {
    Tokens tokens;
    BlockCache::Chain chain;
    std::int64_t computed = 0;
    // Of the prompt, at the first admission.
    std::optional<std::int64_t> cached{};
    // False if it began before the last reset of the cache.
    bool shareable = true;

    bool running() const { return !chain.blocks.empty(); }
    std::int64_t uncomputed() const { return std::ssize(tokens) - computed; }
  };

  void preempt(Sequence& sequence);
  bool make_room(Sequence& sequence);
  bool gains_by_waiting(const Sequence& sequence, std::int64_t cached,
                        const std::vector<const Sequence*>& prefilling) const;

  SchedulerOptions options_;
  BlockCache cache_;
  std::map<SequenceId, Sequence> sequences_;
  Stats totals_;
};

}  // namespace noria::serve
