#include "noria/sync/catalog.h"

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {

Catalog Catalog::of_run(std::shared_ptr<Bucket> bucket) {
  Catalog catalog(std::move(bucket));
  if (!catalog.refresh()) throw NotFound("there is no published version in {}", catalog.bucket().url());
  return catalog;
}

std::vector<std::string> Catalog::list_after(const std::string& key) {
  std::vector<std::string> keys = bucket_->list_after(kManifestFolder, key);
  std::erase_if(keys, [](const std::string& listed) { return !version_of_key(listed); });
  return keys;
}

bool Catalog::refresh(std::optional<Version> discovered) {
  std::vector<std::string> keys = list_after("");
  if (const std::string key = manifest_key(discovered.value_or(0));
      discovered && lists(key) && (keys.empty() || keys.back() < key)) {
    keys.push_back(key);
  }
  if (keys == keys_) return false;
  // Pruning never takes the newest manifest. If it has gone, the same keys may come back with another run in them.
  if (!keys_.empty() && (keys.empty() || keys.back() < keys_.back())) manifests_.clear();
  keys_ = std::move(keys);
  std::erase_if(manifests_, [&](const auto& entry) { return !lists(entry.first); });
  return true;
}

bool Catalog::look_for_newer() {
  const std::vector<std::string> newer = list_after(keys_.empty() ? "" : keys_.back());
  keys_.insert(keys_.end(), newer.begin(), newer.end());
  return !newer.empty();
}

bool Catalog::discover(Version version) {
  const std::string key = manifest_key(version);
  if (lists(key)) return false;
  try {
    read(key);
  } catch (const NotFound&) {
    return false;
  }
  keys_.insert(std::ranges::upper_bound(keys_, key), key);
  return true;
}

const Manifest& Catalog::read(const std::string& key) {
  if (const auto cached = manifests_.find(key); cached != manifests_.end()) return cached->second;
  const std::string origin = url_of(*bucket_, key);
  Manifest manifest = Manifest::parse(fetch_record(*bucket_, key), origin);
  if (manifest.part) throw Corrupt("{} is a copy of {}", origin, manifest.receipt_key(*manifest.part));
  if (manifest.key() != key) throw Corrupt("{} is a copy of {}", origin, manifest.key());
  if (!run_id_) run_id_ = manifest.run_id;
  if (manifest.run_id != *run_id_)
    throw OtherRun("{} belongs to run {}, not to run {}", origin, manifest.run_id, *run_id_);
  return manifests_.emplace(key, std::move(manifest)).first->second;
}

}  // namespace noria
