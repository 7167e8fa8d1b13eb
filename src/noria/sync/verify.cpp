#include "noria/sync/verify.h"

#include "noria/base/error.h"
#include "noria/sync/objects.h"
#include "noria/weights/patch.h"
#include "noria/weights/scratch_weights.h"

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
    const Delta delta = fetch_delta(catalog_.bucket(), manifest);
    if (replayed_ && replayed_->weights_hash == manifest.parent->weights_hash) {
      const LiveWeights weights(copy_->tensors());
      Patch::stage(weights, weights, {&delta, 1}, *manifest.id.weights_hash).commit();
      replayed_ = manifest.id;
    } else if (catalog_.keys().front() != manifest_key(manifest.id.version, true)) {
      // Pruning keeps the delta that leads to the oldest anchor, for replicas that are one version behind it.
      throw NotFound("it cannot be replayed without its parent, version {}", manifest.parent->version);
    }
  }

  void check_starting_point(const Manifest& manifest) {
    const StartingPoint start = fetch_starting_point(catalog_.bucket(), manifest, resolve_base_);
    if (replayed_ && replayed_->version == manifest.id.version) {
      if (replayed_ != manifest.id) throw Corrupt("it does not agree with the delta of the same version");
      return;
    }
    replayed_.reset();
    copy_.emplace();
    for (const TensorView& tensor : start.weights.tensors()) copy_->add(tensor);
    replayed_ = manifest.id;
  }

  Catalog& catalog_;
  const BaseResolver& resolve_base_;
  std::optional<ScratchWeights> copy_;
  std::optional<VersionId> replayed_;  // What the copy holds.
};

// A live run may prune what was listed at the start.
bool has_been_pruned(Bucket& bucket, Version version) {
  const std::vector<std::string> keys = bucket.list(kManifestFolder);
  return !keys.empty() && version_of_key(keys.front()) > version;
}

}  // namespace

void verify(std::shared_ptr<Bucket> bucket, const BaseResolver& resolve_base,
            const std::function<void(const Verdict&)>& report) {
  Catalog catalog = Catalog::of_run(std::move(bucket));
  std::vector<std::string> keys = catalog.keys();
  // A version's delta goes before its anchor, which is then compared with it.
  std::ranges::sort(keys, {}, [](const std::string& key) { return std::pair(*version_of_key(key), key.size()); });
  Verifier verifier(catalog, resolve_base);
  for (const std::string& key : keys) {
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
      if (has_been_pruned(catalog.bucket(), verdict.version)) continue;
      verdict.problem = error.what();
    }
    report(verdict);
  }
}

}  // namespace noria
