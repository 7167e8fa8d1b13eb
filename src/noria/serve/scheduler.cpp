#include "noria/serve/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace noria::serve {
namespace {

// A step's delay costs about as much as computing this many tokens twice.
constexpr std::int64_t kTokensWorthWaiting = 8;

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options) : options_(options), cache_(options.blocks) {
  if (options.snapshots) states_.emplace(options.max_sequences, *options.snapshots);
}

void Scheduler::add(SequenceId id, Tokens prompt, Scope scope, bool shares_prefixes,
                    std::optional<std::int64_t> scored_from) {
  const std::int64_t unscored = scored_from ? std::max<std::int64_t>(0, std::ssize(prompt) - *scored_from) : 0;
  sequences_.emplace(id, Sequence{.tokens = std::move(prompt),
                                  .chain = {.scope = std::move(scope)},
                                  .shares_prefixes = shares_prefixes && options_.shares_prefixes,
                                  .unscored = unscored});
}

void Scheduler::remove(SequenceId id) {
  preempt(sequences_.at(id));
  sequences_.erase(id);
}

void Scheduler::preempt(Sequence& sequence) {
  cache_.release(sequence.chain);
  sequence.computed = 0;
  sequence.slots.clear();
  if (sequence.state) states_->give_back(*std::exchange(sequence.state, std::nullopt));
  sequence.stops.clear();
}

// A state is saved where others may want it: before the prompt's last token for the rest of the group, and after the
// `common` tokens that an earlier prompt also began with.
void Scheduler::start_state(Sequence& sequence, const StateTable::Snapshot* snapshot, std::int64_t common, Plan& plan) {
  sequence.state = states_->take();
  if (snapshot != nullptr) plan.state_copies.push_back({snapshot->cell, *sequence.state, 1});
  if (!sequence.shareable) return;
  const std::int64_t last = sequence.reusable();
  if (last >= sequence.computed + kTokensWorthWaiting) sequence.stops.push_back(last);
  if (common >= sequence.computed + kTokensWorthWaiting && common < last) sequence.stops.push_back(common);
}

// False if the sequence was itself the youngest, and had to go.
bool Scheduler::make_room(Sequence& sequence) {
  while (sequence.running() && !cache_.grow(sequence.chain, std::ssize(sequence.tokens))) {
    preempt(std::find_if(sequences_.rbegin(), sequences_.rend(), [](auto& s) { return s.second.running(); })->second);
    ++totals_.preemptions;
  }
  return sequence.running();
}

// Prompts with a common start arrive together. All but the first wait a step and then find it in the cache.
bool Scheduler::gains_by_waiting(const Sequence& sequence, std::int64_t cached,
                                 const std::vector<const Sequence*>& prefilling) const {
  const std::int64_t worthwhile = cached + kTokensWorthWaiting;
  return worthwhile <= sequence.reusable() && std::ranges::any_of(prefilling, [&](const Sequence* other) {
           return other->shareable && other->chain.scope == sequence.chain.scope &&
                  worthwhile <= std::ssize(other->tokens) &&
                  std::equal(sequence.tokens.begin(), sequence.tokens.begin() + worthwhile, other->tokens.begin());
         });
}

// A twin that draws another token finds its past in the cache, which holds no recurrent state for it.
bool Scheduler::may_be_twin(const Sequence& sequence, const Sequence& of) const {
  return !states_ && of.shareable && sequence.shares_prefixes && sequence.unscored == 0 &&
         sequence.tokens.back() == of.tokens.back() && sequence.tokens == of.tokens &&
         sequence.chain.scope == of.chain.scope;
}

void Scheduler::count_start(Sequence& sequence, std::int64_t cached) {
  if (sequence.cached) return;
  sequence.cached = cached;
  totals_.cached_tokens += cached;
  totals_.prompt_tokens += std::ssize(sequence.tokens);
}

Plan Scheduler::plan(bool admit_new) {
  struct Work {
    SequenceId id;
    Sequence* sequence;
    std::int64_t tokens, scores;
    std::vector<SequenceId> twins{};

    bool samples() const { return tokens == sequence->uncomputed(); }
  };
  Plan plan;
  std::vector<Work> work;
  std::vector<const Sequence*> prefilling;
  std::int64_t budget = options_.max_step_tokens;
  // Each takes a row of logits, and there is memory for about as many as there may be sequences.
  std::int64_t scores_left = options_.max_sequences;
  const auto schedule = [&](SequenceId id, Sequence& sequence) {
    const std::int64_t end = sequence.stops.empty() ? std::ssize(sequence.tokens) : sequence.stops.back();
    const std::int64_t plain = sequence.reusable() - sequence.computed;
    std::int64_t count = std::min(budget, end - sequence.computed);
    if (sequence.unscored > scores_left) count = std::min(count, plain + scores_left);
    work.push_back({id, &sequence, count, std::clamp<std::int64_t>(count - plain, 0, sequence.unscored)});
    scores_left -= work.back().scores;
    budget = scores_left > 0 ? budget - count : 0;
    if (sequence.uncomputed() > 1) prefilling.push_back(&sequence);
  };

  const std::int64_t preemptions = totals_.preemptions;
  std::int64_t twins = 0;
  followers_ = 0;
  for (auto& [id, sequence] : sequences_) {
    if (budget > 0 && make_room(sequence)) schedule(id, sequence);
  }
  std::int64_t lookahead = totals_.preemptions == preemptions ? 4 * options_.max_sequences : 0;
  for (auto& [id, sequence] : sequences_) {
    if (sequence.running() || (!admit_new && !sequence.cached)) continue;
    if (std::ssize(work) + twins == options_.max_sequences || lookahead-- == 0) break;
    const auto same = std::ranges::find_if(
        work, [&](const Work& item) { return item.samples() && may_be_twin(sequence, *item.sequence); });
    if (same != work.end()) {
      same->twins.push_back(id);
      count_start(sequence, sequence.reusable());
      ++twins;
      continue;
    }
    if (budget == 0) continue;
    BlockCache::Match match = cache_.find(sequence.chain.scope, std::span(sequence.tokens).first(sequence.reusable()));
    const std::int64_t common = match.tokens();
    const StateTable::Snapshot* snapshot = nullptr;
    if (states_) {
      snapshot = states_->find(sequence.chain.scope, std::span(sequence.tokens).first(common));
      match = cache_.find(sequence.chain.scope, snapshot != nullptr ? snapshot->tokens : std::span<const Token>());
    }
    const std::int64_t cached = match.tokens();
    if (gains_by_waiting(sequence, cached, prefilling)) {
      ++followers_;
      continue;
    }
    std::optional<BlockCache::Chain> chain = cache_.claim(std::move(match), std::ssize(sequence.tokens), plan.copies);
    if (!chain) break;
    sequence.chain = std::move(*chain);
    sequence.computed = cached;
    sequence.shareable = sequence.shares_prefixes;
    if (states_) start_state(sequence, snapshot, common, plan);
    count_start(sequence, cached);
    schedule(id, sequence);
  }
  followers_ += twins;

  std::ranges::stable_sort(work, {}, [](const Work& item) { return item.sequence->chain.scope.weights; });
  std::int64_t snapshots = 0;
  for (Work& item : work) {
    auto& [id, sequence, count, scores, others] = item;
    AttentionSpan span{std::ssize(plan.layout.tokens), count, std::exchange(sequence->slots, {})};
    while (span.context() < sequence->computed) span.slots.push_back(sequence->chain.slot(std::ssize(span.slots)));
    const auto first = sequence->tokens.begin() + sequence->computed;
    plan.layout.tokens.insert(plan.layout.tokens.end(), first, first + count);
    plan.layout.spans.push_back(std::move(span));
    plan.entries.push_back({id, item.samples(), scores, sequence->reusable() + 1, std::move(others)});
    if (!states_) continue;
    const bool stops = !sequence->stops.empty() && sequence->stops.back() == sequence->computed + count;
    plan.states.push_back({*sequence->state, stops ? states_->reserve(snapshots++) : std::nullopt});
  }
  return plan;
}

void Scheduler::complete(Plan& plan) {
  for (std::size_t i = 0; i < plan.entries.size(); ++i) {
    Sequence& sequence = sequences_.at(plan.entries[i].id);
    sequence.computed += plan.layout.spans[i].queries;
    sequence.slots = std::exchange(plan.layout.spans[i].slots, {});
    sequence.unscored -= plan.entries[i].scores;
    if (!plan.entries[i].twins.empty()) {
      const auto slots = std::make_shared<const std::vector<std::int64_t>>(sequence.slots);
      for (const SequenceId twin : plan.entries[i].twins) sequences_.at(twin).twin_slots = slots;
    }
    const auto computed = std::span(sequence.tokens).first(sequence.computed);
    if (sequence.shareable) cache_.publish(sequence.chain, computed);
    if (sequence.stops.empty() || sequence.stops.back() != sequence.computed) continue;
    sequence.stops.pop_back();
    if (const auto cell = plan.states[i].snapshot) {
      states_->publish({sequence.chain.scope, {computed.begin(), computed.end()}, *cell});
    }
  }
}

void Scheduler::append(SequenceId id, Token token) {
  Sequence& sequence = sequences_.at(id);
  sequence.tokens.push_back(token);
  sequence.twin_slots.reset();
}

void Scheduler::reset_cache(bool recompute_running) {
  forget(std::nullopt);
  for (auto& [id, sequence] : sequences_) {
    sequence.shareable = false;
    sequence.stops.clear();
    if (recompute_running) preempt(sequence);
  }
}

void Scheduler::forget(std::optional<std::uint64_t> weights) {
  cache_.forget(weights);
  if (states_) states_->forget(weights);
}

Scheduler::Stats Scheduler::stats() const {
  Stats stats = totals_;
  stats.running = std::ranges::count_if(sequences_, [](const auto& s) { return s.second.running(); });
  stats.running = std::min({stats.running + followers_, options_.max_sequences, std::int64_t{std::ssize(sequences_)}});
  stats.waiting = std::ssize(sequences_) - stats.running;
  stats.cache_usage = static_cast<double>(cache_.in_use()) / static_cast<double>(cache_.capacity());
  return stats;
}

}  // namespace noria::serve
