#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "noria/sync/catalog.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/delta.h"

namespace noria {

// What replaying a delta costs, in the bytes that could be fetched meanwhile: its own, and a scan of the weights, which
// is taken to be 64 times as fast as a download. An anchor costs the size of the weights.
constexpr std::uint64_t replay_cost(std::uint64_t delta_bytes, std::uint64_t weights_bytes) {
  return delta_bytes + weights_bytes / 64;
}

// Finds the local folder of a base model from the name in a manifest, or throws.
using BaseResolver = std::function<std::filesystem::path(const std::string& model)>;

// The mapped and verified weights of an anchor or of the base model.
struct StartingPoint {
  std::vector<Safetensors> shards;
  Weights weights;
  Files model_files;
};

// These throw NotFound or Corrupt, and BadInput for the wrong base model. Large objects go to scratch files.
StartingPoint fetch_starting_point(Bucket& bucket, const Manifest& manifest, const BaseResolver& resolve_base);
Delta fetch_delta(Bucket& bucket, const Manifest& manifest);

// All that it takes to rebuild a version.
struct Route {
  // Absent if the deltas start from the caller's own weights.
  std::optional<StartingPoint> start;
  std::vector<Delta> deltas;
  std::uint64_t bytes = 0;
};

// Finds and fetches routes. It remembers what it has fetched and what has failed, so it serves one attempt to catch up.
class ChainReader {
 public:
  struct Held {
    Hash hash;
    std::uint64_t bytes = 0;
  };

  ChainReader(Catalog& catalog, BaseResolver resolve_base)
      : catalog_(catalog), resolve_base_(std::move(resolve_base)) {}

  // The cheapest route whose objects are all sound. If there is none, it throws what went wrong on the cheapest.
  Route fetch(const VersionId& target, const std::optional<Held>& held);

 private:
  struct Plan {
    const Manifest* start = nullptr;
    std::vector<const Manifest*> deltas;  // Newest first.
  };

  std::optional<Plan> plan(const VersionId& target, const std::optional<Held>& held);
  std::optional<Route> follow(const Plan& plan);
  const Manifest* usable(const std::string& key, const VersionId& id);
  template <class Action>
  bool attempt(const std::string& key, const Action& action);

  Catalog& catalog_;
  BaseResolver resolve_base_;
  std::map<std::string, Delta> deltas_;
  std::map<std::string, std::exception_ptr> failures_;
  std::exception_ptr obstacle_;
};

}  // namespace noria
