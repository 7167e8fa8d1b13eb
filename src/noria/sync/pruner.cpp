#include "noria/sync/pruner.h"

#include <spdlog/spdlog.h>

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {
namespace {

// A listing finds what other trainers have left: at the start, and now and then for one that was slow to die.
constexpr std::size_t kRoundsPerListing = 64;

}  // namespace

void Pruner::add(const Manifest& manifest) {
  if (keep_versions_ == 0) return;
  own_tag_ = manifest.id.publisher_tag();
  catalog_.remember(manifest);
  for (const ObjectRef& object : manifest.objects) objects_.insert(manifest.key_of(object));
  for (const Section& section : manifest.sections) {
    if (section.rank > 0) objects_.insert(manifest.receipt_key(section.rank));
  }
}

void Pruner::vouch_for(const Manifest& anchor) {
  if (keep_versions_ > 0) sound_anchors_.insert(anchor.id.version);
}

bool Pruner::can_start_from(const Manifest& manifest) const {
  if (manifest.kind != ManifestKind::kAnchor) return manifest.kind != ManifestKind::kDelta;
  return manifest.id.publisher_tag() != own_tag_ || sound_anchors_.contains(manifest.id.version);
}

// The newest version that stands on its own, and is no newer than the oldest one to keep or than any parent that the
// later ones need. The parent need not be the version before: a fenced trainer's last one can lie in between.
Version Pruner::oldest_needed() {
  std::set<Version> newer;
  std::map<Version, Version> parents;
  for (auto key = catalog_.keys().rbegin(); key != catalog_.keys().rend(); ++key) {
    const Version version = *version_of_key(*key);
    newer.insert(version);
    try {
      const Manifest& manifest = catalog_.read(*key);
      if (manifest.kind == ManifestKind::kDelta) parents[version] = manifest.parent->version;
      const auto reaches_past = [&](const auto& link) { return link.first > version && link.second < version; };
      if (newer.size() >= keep_versions_ && can_start_from(manifest) && std::ranges::none_of(parents, reaches_past)) {
        return version;
      }
    } catch (const Retryable&) {
      throw;
    } catch (const Error& error) {
      spdlog::debug("pruning does not rely on a damaged manifest: {}", error.what());
    }
  }
  return 0;
}

void Pruner::prune() {
  if (keep_versions_ == 0) return;
  catalog_.refresh();
  const Version oldest = oldest_needed();
  if (oldest == 0) return;
  pruned_below_ = std::max(pruned_below_, oldest);
  sound_anchors_.erase(sound_anchors_.begin(), sound_anchors_.lower_bound(oldest));
  const auto is_old = [&](const std::string& key) { return version_of_key(key).value_or(oldest) < oldest; };

  // Manifests go first, and from the newest down, so that whatever is still listed can still be replayed.
  Bucket& bucket = catalog_.bucket();
  for (auto key = catalog_.keys().rbegin(); key != catalog_.keys().rend(); ++key) {
    if (is_old(*key)) bucket.remove(*key);
  }
  if (rounds_ % kRoundsPerListing == 0) {
    for (std::string& key : bucket.list(kObjectFolder)) objects_.insert(std::move(key));
  }
  ++rounds_;
  std::vector<std::string> old;
  std::ranges::copy_if(objects_, std::back_inserter(old), is_old);
  side_by_side(bucket, old.size(), [&](std::size_t i) { bucket.remove(old[i]); });
  std::erase_if(objects_, is_old);
}

}  // namespace noria
