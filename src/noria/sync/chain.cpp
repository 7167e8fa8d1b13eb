#include "noria/sync/chain.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {

BaseResolver local_base(const std::filesystem::path& folder) {
  return [folder](const std::string& model) {
    if (folder.empty()) throw BadInput("these weights are not those of the base model, {}", model);
    return folder;
  };
}

template <class Action>
bool ChainReader::attempt(const std::string& key, const Action& action) {
  if (!failures_.contains(key)) {
    try {
      action();
      return true;
    } catch (const Retryable&) {
      throw;  // The link is at fault, and a dearer route would fare no better.
    } catch (const Error&) {
      failures_[key] = std::current_exception();
    }
  }
  if (!obstacle_) obstacle_ = failures_[key];
  return false;
}

const Manifest* ChainReader::usable(const std::string& key, const VersionId& id) {
  const Manifest* manifest = nullptr;
  const bool sound = attempt(key, [&] {
    const std::string origin = url_of(catalog_.bucket(), key);
    try {
      manifest = &catalog_.read(key);
    } catch (const NotFound&) {
      throw NotFound("version {} is missing: there is no {}", id.version, origin);
    }
    if (manifest->id == id) return;
    // It may have been read before a trainer wrote the key again.
    catalog_.forget(key);
    throw Corrupt("{} does not describe {}, which a later manifest builds on", origin, id.name);
  });
  return sound ? manifest : nullptr;
}

bool ChainReader::is_held(const Manifest& manifest, const Holding& holding) {
  bool same = false;
  attempt(manifest.key(), [&] {
    const std::shared_ptr<const Selection> selection = selector_.select(catalog_.bucket(), manifest);
    if (!selection) return;
    const std::string layout = selection->layout_hash.hex();
    if (!held_hashes_.contains(layout)) {
      holding.check_fits(selection->layout);
      std::vector<Hash> hashes;
      hashes.reserve(selection->cells.size());
      for (const ShardLayout::Cell& cell : selection->cells) hashes.push_back(holding.tiles_of(cell).hash());
      held_hashes_[layout] = std::move(hashes);
    }
    same = held_hashes_[layout] == selection->hashes_in(manifest);
  });
  return same;
}

// Walks back from the target. Every starting point costs the same, so the first one met is the best of them; the walk
// goes on past it while the caller's own weights may be nearer still.
std::optional<ChainReader::Plan> ChainReader::plan(const VersionId& target, const std::optional<Held>& held) {
  std::optional<Plan> from_start;
  Plan walked;
  std::uint64_t cost_past_start = 0;
  for (const VersionId* id = &target;;) {
    if (held && held->hash == id->weights_hash) return walked;
    const std::string extra_key = manifest_key(id->version, true);
    const Manifest* main = usable(manifest_key(id->version), *id);
    if (main != nullptr && held && held->unidentified && is_held(*main, *held->unidentified)) return walked;
    const bool is_delta = main != nullptr && main->kind == ManifestKind::kDelta;
    const Manifest* start = is_delta ? nullptr : main;
    if (!from_start && start == nullptr && catalog_.lists(extra_key)) start = usable(extra_key, *id);
    if (!from_start && start != nullptr) from_start = {start, walked.deltas};
    if (!is_delta || (from_start && !held)) return from_start;
    if (from_start) {
      cost_past_start += replay_cost(main->object_bytes(), held->bytes);
      // A replica that is one version behind takes the delta, however dense.
      if (cost_past_start > held->bytes && !walked.deltas.empty()) return from_start;
    }
    walked.deltas.push_back(main);
    id = &*main->parent;
  }
}

std::optional<Route> ChainReader::follow(const Plan& plan) {
  Route route;
  const Manifest* newest = plan.deltas.empty() ? plan.start : plan.deltas.front();
  if (newest == nullptr) return route;
  const auto fetch_for = [&](const Manifest& manifest, const auto& action) {
    return attempt(manifest.key(), [&] {
      if (manifest.layout != newest->layout)
        throw Corrupt("{} has another layout than {}", manifest.key(), newest->key());
      route.selection = selector_.select(catalog_.bucket(), manifest);
      action(catalog_.bucket(), manifest, route.selection.get());
    });
  };
  const auto fetch_step = [&](Bucket& bucket, const Manifest& manifest, const Selection* selection) {
    if (!deltas_.contains(manifest.key())) deltas_.emplace(manifest.key(), fetch_deltas(bucket, manifest, selection));
  };
  const auto fetch_start = [&](Bucket& bucket, const Manifest& manifest, const Selection* selection) {
    route.begin_at(manifest, fetch_starting_point(bucket, manifest, selection, resolve_base_));
  };
  // The deltas come first, since they are the cheaper way to learn that the route is broken.
  const std::vector<const Manifest*> steps(plan.deltas.rbegin(), plan.deltas.rend());
  for (const Manifest* step : steps) {
    if (!fetch_for(*step, fetch_step)) return std::nullopt;
  }
  if (plan.start != nullptr && !fetch_for(*plan.start, fetch_start)) return std::nullopt;
  for (const Manifest* step : steps) route.append(*step, deltas_.at(step->key()));
  return route;
}

Route ChainReader::fetch(const VersionId& target, const std::optional<Held>& held) {
  obstacle_ = nullptr;
  // Each failure rules a manifest out, and a walk ends empty-handed only at one that is ruled out.
  while (const std::optional<Plan> next = plan(target, held)) {
    if (std::optional<Route> route = follow(*next)) return std::move(*route);
  }
  std::rethrow_exception(obstacle_);
}

}  // namespace noria
