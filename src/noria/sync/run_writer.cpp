#include "noria/sync/run_writer.h"

#include <spdlog/spdlog.h>

#include <set>

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {

RunWriter::RunWriter(std::shared_ptr<Bucket> bucket, PublisherOptions options)
    : options_(std::move(options)), catalog_(std::move(bucket)) {
  claim();
  if (!catalog_.keys().empty()) {
    inherited_ = catalog_.read(catalog_.keys().back()).id;
    published_ = inherited_->version;
  }
}

void RunWriter::claim() {
  if (options_.run_id.empty()) throw BadInput("a publisher needs a run id");
  Bucket& bucket = catalog_.bucket();
  const auto check_owner = [&](const std::string& owner) {
    if (owner != options_.run_id) {
      throw BadInput("the bucket {} already holds run {}; choose an empty one or delete it", bucket.url(), owner);
    }
  };
  catalog_.refresh();
  if (!catalog_.keys().empty()) check_owner(catalog_.read(catalog_.keys().back()).run_id);
  const std::string claim = serialize_claim(options_.run_id);
  if (!bucket.put(kRunKey, source_of(bytes_of(claim)))) {
    check_owner(parse_claim(fetch_record(bucket, kRunKey), url_of(bucket, kRunKey)));
  }
}

std::string RunWriter::name_for(Version version) const { return fmt::format("v{}-{}", version, tag_); }

void RunWriter::write(Manifest manifest, const std::map<std::string, Bytes>& objects) {
  Bucket& bucket = catalog_.bucket();
  manifest.run_id = options_.run_id;
  manifest.base_model = options_.base_model;
  // A key that is taken may be this very write, repeated after its acknowledgement was lost.
  for (const auto& [file, content] : objects) {
    const ObjectRef& object = manifest.objects.emplace_back(ObjectRef{file, content.size(), hash_bytes(content)});
    if (!bucket.put(manifest.key_of(object), source_of(content))) fetch_object(bucket, manifest, object, [](Bytes) {});
  }
  if (options_.check_ownership) options_.check_ownership();
  const std::string text = manifest.serialize();
  if (!bucket.put(manifest.key(), source_of(bytes_of(text))) && fetch_record(bucket, manifest.key()) != text) {
    throw Error("another trainer has published version {} to {}", manifest.id.version, bucket.url());
  }
  if (!manifest.is_extra_anchor()) {
    published_ = manifest.id.version;
    if (options_.on_published) options_.on_published(manifest.id.version);
  }
  try {
    prune();
  } catch (const Error& error) {
    spdlog::warn("pruning is put off until the next version: {}", error.what());
  }
}

// The newest version that stands on its own and is no newer than the oldest one to keep.
Version RunWriter::oldest_needed() {
  std::set<Version> newer;
  for (auto key = catalog_.keys().rbegin(); key != catalog_.keys().rend(); ++key) {
    const Version version = *version_of_key(*key);
    newer.insert(version);
    if (newer.size() < options_.keep_versions) continue;
    try {
      if (catalog_.read(*key).kind != ManifestKind::kDelta) return version;
    } catch (const Corrupt& error) {
      spdlog::debug("pruning does not rely on a damaged manifest: {}", error.what());
    }
  }
  return 0;
}

void RunWriter::prune() {
  if (options_.keep_versions == 0) return;
  const std::lock_guard lock(pruning_);
  catalog_.refresh();
  const Version oldest = oldest_needed();
  if (oldest <= pruned_below_) return;
  // Manifests go first, and from the newest down, so that whatever is still listed can still be replayed.
  // Objects are found by listing, which also takes those of a trainer that died before it wrote their manifest.
  Bucket& bucket = catalog_.bucket();
  const auto remove_older = [&](const std::vector<std::string>& keys) {
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
      if (version_of_key(*key).value_or(oldest) < oldest) bucket.remove(*key);
    }
  };
  remove_older(catalog_.keys());
  remove_older(bucket.list(kObjectFolder));
  pruned_below_ = oldest;
}

void check_next_version(Version version, Version previous) {
  if (version <= previous || version > kMaxVersion) {
    throw BadInput("cannot publish version {}: it must be from {} to {}", version, previous + 1, kMaxVersion);
  }
}

}  // namespace noria
