#include "noria/serve/scheduler.h"

#include <algorithm>
#include <ranges>

namespace noria::serve {
namespace {

// A step's delay costs about as much as computing this many tokens twice.
constexpr std::int64_t kTokensWorthWaiting = 8;

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options) : options_(options), cache_(options.blocks) {}

void Scheduler::add(SequenceId id, Tokens prompt, Scope scope) {
  sequences_.emplace(id, Sequence{.tokens = std::move(prompt), .chain = {.scope = std::move(scope)}});
}

void Scheduler::remove(SequenceId id) {
  cache_.release(sequences_.at(id).chain);
  sequences_.erase(id);
}

void Scheduler::preempt(Sequence& sequence) {
  cache_.release(sequence.chain);
  sequence.computed = 0;
}

// False if the sequence was itself the youngest, and had to go.
bool Scheduler::make_room(Sequence& sequence) {
  while (sequence.running() && !cache_.grow(sequence.chain, std::ssize(sequence.tokens))) {
    preempt(std::find_if(sequences_.rbegin(), sequences_.rend(), [](auto& s) { return s.second.running(); })->second);
    ++totals_.preemptions;
  }
  return sequence.running();
}

// The samples of a group arrive together. All but the first wait a step and then find their prompt in the cache.
bool Scheduler::gains_by_waiting(const Sequence& sequence, std::int64_t cached,
                                 const std::vector<const Sequence*>& prefilling) const {
  const std::int64_t worthwhile = cached + kTokensWorthWaiting;
  return worthwhile < std::ssize(sequence.tokens) &&
         std::ranges::any_of(
             prefilling,
             [&](const Sequence* other) {
               return other->shareable && other->chain.scope == sequence.chain.scope &&
                      worthwhile <= std::ssize(other->tokens) &&
                      std::equal(sequence.tokens.begin(), sequence.tokens.begin() + worthwhile, other->tokens.begin());
             });
}

Plan Scheduler::plan(bool admit_new) {
  struct Work {
    SequenceId id;
    const Sequence* sequence;
    std::int64_t tokens;
  };
  Plan plan;
  std::vector<Work> work;
  std::vector<const Sequence*> prefilling;
  std::int64_t budget = options_.max_step_tokens;
  const auto schedule = [&](SequenceId id, const Sequence& sequence) {
    work.push_back({id, &sequence, std::min(budget, sequence.uncomputed())});
    budget -= work.back().tokens;
    if (sequence.uncomputed() > 1) prefilling.push_back(&sequence);
  };

  const std::int64_t preemptions = totals_.preemptions;
  for (auto& [id, sequence] : sequences_) {
    if (budget > 0 && make_room(sequence)) schedule(id, sequence);
  }
  std::int64_t lookahead = totals_.preemptions == preemptions ? 4 * options_.max_sequences : 0;
  for (auto& [id, sequence] : sequences_) {
    if (sequence.running() || (!admit_new && !sequence.cached)) continue;
    if (budget == 0 || std::ssize(work) == options_.max_sequences || lookahead-- == 0) break;
    // The last token is always computed, for its logits.
    BlockCache::Match match =
        cache_.find(sequence.chain.scope, std::span(sequence.tokens).first(sequence.tokens.size() - 1));
    const std::int64_t cached = match.tokens();
    if (gains_by_waiting(sequence, cached, prefilling)) continue;
    std::optional<BlockCache::Chain> chain = cache_.claim(std::move(match), std::ssize(sequence.tokens), plan.copies);
    if (!chain) break;
    sequence.chain = std::move(*chain);
    sequence.computed = cached;
    sequence.shareable = true;
    if (!sequence.cached) {
      sequence.cached = cached;
      totals_.cached_tokens += cached;
      totals_.prompt_tokens += std::ssize(sequence.tokens);
    }
    schedule(id, sequence);
  }

  std::ranges::stable_sort(work, {}, [](const Work& item) { return item.sequence->chain.scope.weights; });
  for (const auto& [id, sequence, count] : work) {
    model::AttentionSpan span{std::ssize(plan.layout.tokens), count, sequence->chain.slots(sequence->computed + count)};
    const auto first = sequence->tokens.begin() + sequence->computed;
    plan.layout.tokens.insert(plan.layout.tokens.end(), first, first + count);
    plan.layout.spans.push_back(std::move(span));
    plan.entries.push_back({id, count == sequence->uncomputed()});
  }
  return plan;
}

void Scheduler::complete(const Plan& plan) {
  for (std::size_t i = 0; i < plan.entries.size(); ++i) {
    Sequence& sequence = sequences_.at(plan.entries[i].id);
    sequence.computed += plan.layout.spans[i].queries;
    if (sequence.shareable) cache_.publish(sequence.chain, std::span(sequence.tokens).first(sequence.computed));
  }
}

void Scheduler::reset_cache(bool recompute_running) {
  cache_.forget();
  for (auto& [id, sequence] : sequences_) {
    sequence.shareable = false;
    if (recompute_running) preempt(sequence);
  }
}

Scheduler::Stats Scheduler::stats() const {
  Stats stats = totals_;
  stats.running = std::ranges::count_if(sequences_, [](const auto& s) { return s.second.running(); });
  stats.waiting = std::ssize(sequences_) - stats.running;
  stats.cache_usage = static_cast<double>(cache_.in_use()) / static_cast<double>(cache_.capacity());
  return stats;
}

}  // namespace noria::serve
