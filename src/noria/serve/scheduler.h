#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "noria/base/layout.h"
#include "noria/serve/block_cache.h"
#include "noria/serve/state_table.h"

namespace noria::serve {

// Lower ids are older, and are served first.
using SequenceId = std::uint64_t;

struct SchedulerOptions {
  std::int64_t blocks = 0;
  std::int64_t max_sequences = 0;
  std::int64_t max_step_tokens = 0;
  // For a model with recurrent state: how many states are kept beside those of the running sequences.
  std::optional<std::int64_t> snapshots{};
  // False for a runner that computes each sequence from its start.
  bool shares_prefixes = true;
};

// One forward pass. Entry i describes layout.spans[i], and entries with the same weights are adjacent.
struct Plan {
  struct Entry {
    SequenceId id;
    // False while part of a long prompt is still to come.
    bool samples;
    // How many tokens of the prompt get their logprobs from this pass, and the place of the first.
    std::int64_t scores = 0, first_scored = 0;
    // Sequences with the same tokens, which hold no blocks. Each draws its own next token from this one's logits.
    std::vector<SequenceId> twins{};

    // The logits of so many of the span's last tokens are wanted.
    std::int64_t outputs() const { return scores + (samples ? 1 : 0); }
  };
  // The cell that holds a sequence's state before and after the pass, and one that also gets it afterwards.
  struct State {
    std::int64_t cell;
    std::optional<std::int64_t> snapshot{};
  };

  std::vector<SlotCopy> copies;
  // Like `copies`, between cells.
  std::vector<SlotCopy> state_copies;
  // One for each entry, if the model has recurrent state.
  std::vector<State> states;
  Layout layout;
  std::vector<Entry> entries;
};

// Continuous batching: each step advances every running sequence and fills the rest with waiting prompts. When the
// cache is full, the youngest sequence gives up its blocks and is computed again later. It has no tensors or clock.
class Scheduler {
 public:
  struct Stats {
    // With those whose tokens another is computing. Clients take a queue for overload, and would send fewer.
    std::int64_t running = 0;
    std::int64_t waiting = 0;
    double cache_usage = 0;
    std::int64_t prompt_tokens = 0;
    std::int64_t cached_tokens = 0;
    std::int64_t preemptions = 0;
  };

  explicit Scheduler(const SchedulerOptions& options);

  // The prompt, with all that will be appended to it, must fit the cache. From `scored_from` on, which is at least 1,
  // each of its tokens is scored exactly once, so no cache stands in for the tokens that predict those.
  void add(SequenceId id, Tokens prompt, Scope scope, bool shares_prefixes = true,
           std::optional<std::int64_t> scored_from = std::nullopt);
  void remove(SequenceId id);

  // Without `admit_new`, only sequences that have run before go on.
  Plan plan(bool admit_new = true);
  // After the plan's forward pass. It takes back the spans' slots. Each entry that samples then needs append() or
  // remove(), and so do its twins.
  void complete(Plan& plan);
  void append(SequenceId id, Token token);

  // Nothing computed so far is reused. Running sequences go on with what they have, or start again.
  void reset_cache(bool recompute_running);
  // Drops what one set of weights has cached, or everything.
  void forget(std::optional<std::uint64_t> weights);

  const Tokens& tokens(SequenceId id) const { return sequences_.at(id).tokens; }
  std::int64_t cached_tokens(SequenceId id) const { return sequences_.at(id).cached.value_or(0); }
  // Of the tokens that have been through the model.
  const std::vector<std::int64_t>& computed_slots(SequenceId id) const {
    const Sequence& sequence = sequences_.at(id);
    return sequence.twin_slots ? *sequence.twin_slots : sequence.slots;
  }
  Stats stats() const;

 private:
  struct Sequence {
    Tokens tokens;
    BlockCache::Chain chain;
    bool shares_prefixes = true;
    std::int64_t computed = 0;
    // Of the computed tokens. Each plan borrows the list, since a GPU would wait while it was made anew.
    std::vector<std::int64_t> slots{};
    // Of the prompt, at the first admission.
    std::optional<std::int64_t> cached{};
    // False if it began before the last reset of the cache.
    bool shareable = true;
    // While it runs on a model with recurrent state: its cell, and the lengths at which to save it, the next one last.
    std::optional<std::int64_t> state{};
    std::vector<std::int64_t> stops{};
    // How many of the prompt's last tokens are still to be scored.
    std::int64_t unscored = 0;
    // Those of the sequence that it is a twin of, from a completed pass until its token is drawn.
    std::shared_ptr<const std::vector<std::int64_t>> twin_slots{};

    bool running() const { return !chain.blocks.empty(); }
    // The tokens before the first whose logits are wanted.
    std::int64_t reusable() const { return std::ssize(tokens) - 1 - unscored; }
    std::int64_t uncomputed() const { return std::ssize(tokens) - computed; }
  };

  void preempt(Sequence& sequence);
  void start_state(Sequence& sequence, const StateTable::Snapshot* snapshot, std::int64_t common, Plan& plan);
  bool make_room(Sequence& sequence);
  void count_start(Sequence& sequence, std::int64_t cached);
  bool may_be_twin(const Sequence& sequence, const Sequence& of) const;
  bool gains_by_waiting(const Sequence& sequence, std::int64_t cached,
                        const std::vector<const Sequence*>& prefilling) const;

  SchedulerOptions options_;
  BlockCache cache_;
  std::optional<StateTable> states_;
  std::map<SequenceId, Sequence> sequences_;
  Stats totals_;
  std::int64_t followers_ = 0;  // In the last plan, the twins and those that wait for another's prompt.
};

}  // namespace noria::serve
