#include "noria/sync/catalog.h"

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {

Catalog Catalog::of_run(std::shared_ptr<Bucket> bucket) {
  Catalog catalog(std::move(bucket));
  if (!catalog.refresh()) throw NotFound("there is no published version in {}", catalog.bucket().url());
  return catalog;
}

bool Catalog::refresh() {
  std::vector<std::string> keys = bucket_->list(kManifestFolder);
  std::erase_if(keys, [](const std::string& key) { return !version_of_key(key); });
  if (keys == keys_) return false;
  // Pruning never takes the newest manifest. If it has gone, the same keys may come back with another run in them.
  if (!keys_.empty() && (keys.empty() || keys.back() < keys_.back())) manifests_.clear();
  keys_ = std::move(keys);
  std::erase_if(manifests_, [&](const auto& entry) { return !lists(entry.first); });
  return true;
}

const Manifest& Catalog::read(const std::string& key) {
  if (const auto cached = manifests_.find(key); cached != manifests_.end()) return cached->second;
  const std::string origin = url_of(*bucket_, key);
  Manifest manifest = Manifest::parse(fetch_record(*bucket_, key), origin);
  if (manifest.key() != key) throw Corrupt("{} is a copy of {}", origin, manifest.key());
  if (!run_id_) run_id_ = manifest.run_id;
  if (manifest.run_id != *run_id_)
    throw BadInput("{} belongs to run {}, not to run {}", origin, manifest.run_id, *run_id_);
  return manifests_.emplace(key, std::move(manifest)).first->second;
}

}  // namespace noria
