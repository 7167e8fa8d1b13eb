#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "noria/serve/block_cache.h"

namespace noria::serve {

// Decides which cells hold which recurrent states. It has no tensors.
//
// Keys and values can be reused up to any token, but a state only at the token where it was saved. So each running
// sequence has a cell of its own, and the other cells hold snapshots, of which the least recently used goes first.
class StateTable {
 public:
  struct Snapshot {
    Scope scope;
    // The state is the one after these.
    Tokens tokens;
    std::int64_t cell;
  };

  StateTable(std::int64_t sequences, std::int64_t snapshots);

  // A running sequence's cell.
  std::int64_t take();
  void give_back(std::int64_t cell) { idle_.push_back(cell); }

  // The longest snapshot that these tokens start with, or null. It counts as a use, and lasts until the table changes.
  const Snapshot* find(const Scope& scope, std::span<const Token> tokens);
  // The cell for the nth snapshot of a step, if there are that many. What it held can no longer be found.
  std::optional<std::int64_t> reserve(std::int64_t nth);
  // Once a reserved cell has been written.
  void publish(Snapshot snapshot);
  // Every snapshot, or those that one set of weights computed.
  void forget(std::optional<std::uint64_t> weights = std::nullopt);

 private:
  std::vector<std::int64_t> idle_;
  // Cells for snapshots that hold none.
  std::vector<std::int64_t> blank_;
  // Next to go first.
  std::list<Snapshot> snapshots_;
};

}  // namespace noria::serve
