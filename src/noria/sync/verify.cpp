#include "noria/sync/verify.h"

#include <spdlog/spdlog.h>

#include "noria/base/error.h"
#include "noria/sync/objects.h"
#include "noria/sync/rebuilt_weights.h"

namespace noria {
namespace {

class Verifier {
 public:
  Verifier(Catalog& catalog, const BaseResolver& resolve_base) : catalog_(catalog), resolve_base_(resolve_base) {}

  void check(const Manifest& manifest) {
    if (manifest.kind == ManifestKind::kDelta) {
      check_delta(manifest);
    } else if (manifest.id.weights_hash) {
      check_starting_point(manifest);
    } else {
      for (const auto& [name, content] : fetch_files(catalog_.bucket(), manifest)) {
        if (name.ends_with(".safetensors")) Safetensors::parse(bytes_of(content), name);
      }
    }
  }

 private:
  void check_delta(const Manifest& manifest) {
    Route route = empty_route(manifest);
    route.append(manifest, fetch_deltas(catalog_.bucket(), manifest, route.selection.get()));
    if (!replayed_ || replayed_->weights_hash != manifest.parent->weights_hash) {
      // Pruning keeps the delta that leads to the oldest anchor, for replicas that are one version behind it.
      if (catalog_.lists(manifest_key(manifest.id.version, true)) && was_pruned(*manifest.parent)) return;
      go_back_to(*manifest.parent, manifest.id);
    }
    // A failure leaves the copy worthless.
    replayed_.reset();
    copy_->advance(route, manifest.id);
    replayed_ = manifest.id;
  }

  // Pruning may have been cut short after it, and a fenced trainer's last write may have landed under its key.
  bool was_pruned(const VersionId& parent) const {
    const std::string key = manifest_key(parent.version);
    return !catalog_.lists(key) || catalog_.read(key).id.publisher_tag() != parent.publisher_tag();
  }

  // A resumed trainer's first delta can branch off before the last version of the trainer that it has fenced off.
  void go_back_to(const VersionId& parent, const VersionId& child) {
    std::optional<Route> route;
    try {
      if (child.publisher_tag() != parent.publisher_tag() || (replayed_ && replayed_->version > parent.version)) {
        route = ChainReader(catalog_, resolve_base_, &selector_).fetch(parent, {});
      }
    } catch (const Retryable&) {
      throw;
    } catch (const Error& error) {
      spdlog::debug("version {} cannot be rebuilt: {}", parent.version, error.what());
    }
    if (!route) throw NotFound("it cannot be replayed without its parent, version {}", parent.version);
    rebuild(*route, parent);
  }

  Route empty_route(const Manifest& manifest) {
    Route route;
    route.selection = selector_.select(catalog_.bucket(), manifest);
    return route;
  }

  void rebuild(const Route& route, const VersionId& id) {
    replayed_.reset();
    copy_.emplace(route, id);
    replayed_ = id;
  }

  void check_starting_point(const Manifest& manifest) {
    Route route = empty_route(manifest);
    route.begin_at(manifest, fetch_starting_point(catalog_.bucket(), manifest, route.selection.get(), resolve_base_));
    if (replayed_ && replayed_->version == manifest.id.version) {
      if (replayed_ != manifest.id) throw Corrupt("it does not agree with the delta of the same version");
      return;
    }
    rebuild(route, manifest.id);
  }

  Catalog& catalog_;
  const BaseResolver& resolve_base_;
  Selector selector_;
  std::optional<RebuiltWeights> copy_;
  std::optional<VersionId> replayed_;  // What the copy holds.
};

// A live run may prune what was listed at the start.
bool has_been_pruned(Bucket& bucket, Version version) {
  const std::vector<std::string> keys = bucket.list(kManifestFolder);
  return !keys.empty() && version_of_key(keys.front()) > version;
}

// A fenced trainer can land one version and one anchor after its successor has pruned what they need. They then come
// first in the bucket, with another trainer's versions right after them. Returns how many of the keys may be such.
std::size_t count_strays(Catalog& catalog, const std::vector<std::string>& keys) {
  const auto tag = [&](std::size_t i) { return catalog.read(keys[std::min(i, keys.size() - 1)]).id.publisher_tag(); };
  std::size_t count = 0;
  try {
    while (tag(count) != tag(count + 1) || tag(count) != tag(count + 2)) ++count;
  } catch (const Error& error) {
    spdlog::debug("the manifests from {} on are checked like any other: {}", keys[count], error.what());
  }
  return count;
}

}  // namespace

void verify(std::shared_ptr<Bucket> bucket, const BaseResolver& resolve_base,
            const std::function<void(const Verdict&)>& report) {
  Catalog catalog = Catalog::of_run(std::move(bucket));
  std::vector<std::string> keys = catalog.keys();
  // A version's delta goes before its anchor, which is then compared with it.
  std::ranges::sort(keys, {}, [](const std::string& key) { return std::pair(*version_of_key(key), key.size()); });
  Verifier verifier(catalog, resolve_base);
  const std::size_t strays = count_strays(catalog, keys);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::string& key = keys[i];
    Verdict verdict;
    verdict.version = *version_of_key(key);
    try {
      const Manifest& manifest = catalog.read(key);
      verdict = {verdict.version,
                 std::string(kind_name(manifest.kind)),
                 manifest.object_bytes(),
                 manifest.id.weights_hash,
                 {}};
      verifier.check(manifest);
    } catch (const Error& error) {
      if (i < strays && dynamic_cast<const NotFound*>(&error) != nullptr) continue;
      if (has_been_pruned(catalog.bucket(), verdict.version)) continue;
      verdict.problem = error.what();
    }
    report(verdict);
  }
}

}  // namespace noria
