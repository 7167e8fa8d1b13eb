#pragma once

#include <exception>
#include <map>
#include <optional>
#include <vector>

#include "noria/sync/catalog.h"
#include "noria/sync/route.h"

namespace noria {

// What replaying a delta costs, in the bytes that could be fetched meanwhile: its own, and a scan of the weights, which
// is taken to be 64 times as fast as a download. An anchor costs the size of the weights.
constexpr std::uint64_t replay_cost(std::uint64_t delta_bytes, std::uint64_t weights_bytes) {
  return delta_bytes + weights_bytes / 64;
}

// For a follower, which has its base model in this folder, or not at all if the path is empty.
BaseResolver local_base(const std::filesystem::path& folder);

// Finds and fetches routes. It remembers what it has fetched and what has failed, so it serves one attempt to catch up.
class ChainReader {
 public:
  struct Held {
    std::optional<Hash> hash;
    // Of the whole model.
    std::uint64_t bytes = 0;
    // The weights themselves, if they may be a sharded version that the hash does not name.
    const Holding* unidentified = nullptr;
  };

  // A selector that outlives it saves fetching a layout again, and can choose a part of the weights.
  ChainReader(Catalog& catalog, BaseResolver resolve_base, Selector* selector = nullptr)
      : catalog_(catalog),
        resolve_base_(std::move(resolve_base)),
        selector_(selector != nullptr ? *selector : own_selector_) {}

  // The cheapest route whose objects are all sound. If there is none, it throws what went wrong on the cheapest.
  Route fetch(const VersionId& target, const std::optional<Held>& held);

 private:
  struct Plan {
    const Manifest* start = nullptr;
    std::vector<const Manifest*> deltas;  // Newest first.
  };

  std::optional<Plan> plan(const VersionId& target, const std::optional<Held>& held);
  std::optional<Route> follow(const Plan& plan);
  bool is_held(const Manifest& manifest, const Holding& holding);
  const Manifest* usable(const std::string& key, const VersionId& id);
  template <class Action>
  bool attempt(const std::string& key, const Action& action);

  Catalog& catalog_;
  BaseResolver resolve_base_;
  Selector own_selector_;
  Selector& selector_;
  // Of the held weights' cells, by layout.
  std::map<std::string, std::vector<Hash>> held_hashes_;
  std::map<std::string, std::vector<Delta>> deltas_;
  std::map<std::string, std::exception_ptr> failures_;
  std::exception_ptr obstacle_;
};

}  // namespace noria
