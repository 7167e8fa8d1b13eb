#include "noria/serve/state_table.h"

#include <algorithm>

namespace noria::serve {

StateTable::StateTable(std::int64_t sequences, std::int64_t snapshots) {
  for (std::int64_t cell = sequences + snapshots; cell-- > 0;) (cell < sequences ? idle_ : blank_).push_back(cell);
}

std::int64_t StateTable::take() {
  const std::int64_t cell = idle_.at(idle_.size() - 1);
  idle_.pop_back();
  return cell;
}

const StateTable::Snapshot* StateTable::find(const Scope& scope, std::span<const Token> tokens) {
  auto best = snapshots_.end();
  for (auto each = snapshots_.begin(); each != snapshots_.end(); ++each) {
    const std::size_t length = each->tokens.size();
    if (length > tokens.size() || (best != snapshots_.end() && length <= best->tokens.size())) continue;
    if (each->scope == scope && std::ranges::equal(each->tokens, tokens.first(length))) best = each;
  }
  if (best == snapshots_.end()) return nullptr;
  snapshots_.splice(snapshots_.end(), snapshots_, best);
  return &*best;
}

std::optional<std::int64_t> StateTable::reserve(std::int64_t nth) {
  if (nth == std::ssize(blank_) && !snapshots_.empty()) {
    blank_.push_back(snapshots_.front().cell);
    snapshots_.pop_front();
  }
  return nth < std::ssize(blank_) ? std::optional(blank_[nth]) : std::nullopt;
}

void StateTable::publish(Snapshot snapshot) {
  const auto same = [&](const Snapshot& s) { return s.scope == snapshot.scope && s.tokens == snapshot.tokens; };
  if (std::ranges::any_of(snapshots_, same)) return;
  std::erase(blank_, snapshot.cell);
  snapshots_.push_back(std::move(snapshot));
}

void StateTable::forget(std::optional<std::uint64_t> weights) {
  const auto goes = [&](const Snapshot& snapshot) { return !weights || snapshot.scope.weights == *weights; };
  // Taking these first keeps the host from touching fresh memory.
  for (const Snapshot& snapshot : snapshots_) {
    if (goes(snapshot)) blank_.insert(blank_.begin(), snapshot.cell);
  }
  snapshots_.remove_if(goes);
}

}  // namespace noria::serve
