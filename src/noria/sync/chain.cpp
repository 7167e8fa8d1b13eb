#include "noria/sync/chain.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/sync/objects.h"

namespace noria {
namespace {

Safetensors fetch_safetensors(Bucket& bucket, const Manifest& manifest, const ObjectRef& object) {
  const Mapping<Bytes> file = spool([&](const ByteSink& sink) { fetch_object(bucket, manifest, object, sink); });
  return Safetensors::parse(file.bytes, url_of(bucket, manifest.key_of(object)), file.owner);
}

StartingPoint open_base(const Manifest& manifest, const std::filesystem::path& folder) {
  const Checkpoint base = Checkpoint::open(folder);
  std::vector<TensorView> tensors = base.tensors();
  std::erase_if(
      tensors, [&](const TensorView& tensor) { return std::ranges::count(manifest.omitted_tensors, tensor.name) > 0; });
  return {base.shards(), Weights(tensors), read_model_files(folder)};
}

StartingPoint fetch_anchor(Bucket& bucket, const Manifest& manifest) {
  const Safetensors file =
      fetch_safetensors(bucket, manifest, *std::ranges::find(manifest.objects, kWeightsFile, &ObjectRef::file));
  return {{file}, Weights(file.tensors()), fetch_files(bucket, manifest, kWeightsFile)};
}

}  // namespace

StartingPoint fetch_starting_point(Bucket& bucket, const Manifest& manifest, const BaseResolver& resolve_base) {
  const bool is_base = manifest.kind == ManifestKind::kBase;
  const std::filesystem::path folder = is_base ? resolve_base(manifest.base_model) : "";
  StartingPoint start = is_base ? open_base(manifest, folder) : fetch_anchor(bucket, manifest);
  if (start.weights.hash() == manifest.id.weights_hash) return start;
  if (is_base)
    throw BadInput("the weights in {} are not those of the run's base model, {}", folder.string(), manifest.base_model);
  throw Corrupt("the weights of {} do not have the hash that it names", url_of(bucket, manifest.key()));
}

Delta fetch_delta(Bucket& bucket, const Manifest& manifest) {
  Delta delta(fetch_safetensors(bucket, manifest, manifest.objects.front()));
  if (delta.header().base_hash != manifest.parent->weights_hash ||
      delta.header().result_hash != manifest.id.weights_hash) {
    throw Corrupt("{} is not the delta that its manifest describes", delta.origin());
  }
  return delta;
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
    if (manifest->id != id) throw Corrupt("{} does not describe {}, which a later manifest builds on", origin, id.name);
  });
  return sound ? manifest : nullptr;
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
  // The deltas come first, since they are the cheaper way to learn that the route is broken.
  for (auto step = plan.deltas.rbegin(); step != plan.deltas.rend(); ++step) {
    const Manifest& manifest = **step;
    const std::string key = manifest.key();
    if (!deltas_.contains(key) &&
        !attempt(key, [&] { deltas_.emplace(key, fetch_delta(catalog_.bucket(), manifest)); })) {
      return std::nullopt;
    }
    route.deltas.push_back(deltas_.at(key));
    route.bytes += manifest.object_bytes();
  }
  if (plan.start != nullptr) {
    if (!attempt(plan.start->key(),
                 [&] { route.start = fetch_starting_point(catalog_.bucket(), *plan.start, resolve_base_); })) {
      return std::nullopt;
    }
    route.bytes += plan.start->object_bytes();
  }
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
