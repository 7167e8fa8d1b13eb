#include "noria/sync/pull.h"

#include <spdlog/spdlog.h>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/sync/objects.h"
#include "noria/sync/rebuilt_weights.h"
#include "noria/weights/rewrite.h"

namespace noria {
namespace {

const Manifest& find_version(Catalog& catalog, Version version) {
  for (const bool extra_anchor : {false, true}) {
    const std::string key = manifest_key(version, extra_anchor);
    if (catalog.lists(key)) return catalog.read(key);
  }
  throw NotFound("{} has no version {}; its oldest is {} and its newest {}", catalog.bucket().url(), version,
                 *version_of_key(catalog.keys().front()), *catalog.newest());
}

void write_weights(const Route& route, const VersionId& id, const std::filesystem::path& path) {
  const Metadata metadata = {{"format", "pt"}};
  // A sharded version's chunks are not in a file's order, so it takes a detour through a scratch file.
  if (route.selection) return save_safetensors(RebuiltWeights(route, id).tensors(), metadata, path);
  const Weights& start = *route.start->whole;
  const std::vector<Delta>& deltas = route.deltas.front();
  for (const Delta& delta : deltas) delta.check_fits(start);
  const Hash result = rewrite_weights(
      start, {{path, plan_safetensors(start.tensors(), metadata)}},
      [&](std::size_t chunk, const ByteSink& sink) { return replay_chunk(start, chunk, deltas, sink); });
  if (result != id.weights_hash) throw Corrupt("version {} does not replay to the hash that it names", id.version);
}

}  // namespace

std::map<Version, std::optional<std::int64_t>> list_versions(std::shared_ptr<Bucket> bucket) {
  Catalog catalog = Catalog::of_run(std::move(bucket));
  std::map<Version, std::optional<std::int64_t>> steps;
  for (const std::string& key : catalog.keys()) {
    std::optional<std::int64_t>& step = steps[version_of_key(key).value()];
    try {
      if (!step) step = catalog.read(key).step;
    } catch (const NotFound& error) {
      spdlog::debug("a version has just been pruned: {}", error.what());
    } catch (const Corrupt& error) {
      spdlog::warn("passing over a manifest: {}", error.what());
    }
  }
  return steps;
}

VersionId pull(std::shared_ptr<Bucket> bucket, std::optional<Version> version, const std::filesystem::path& folder,
               const BaseResolver& resolve_base) {
  const PendingOutput output(folder, PendingOutput::Kind::kFolder);
  Catalog catalog = Catalog::of_run(std::move(bucket));
  const Manifest& manifest = find_version(catalog, version.value_or(*catalog.newest()));
  Files files;
  if (manifest.id.weights_hash) {
    const Route route = ChainReader(catalog, resolve_base).fetch(manifest.id, {});
    write_weights(route, manifest.id, output.path() / kWeightsFile);
    files = route.start->model_files;
  } else if (manifest.kind == ManifestKind::kAdapter) {
    files = fetch_files(catalog.bucket(), manifest);
  } else {
    throw BadInput("version 0 has no adapter: it is the base model, {}", manifest.base_model);
  }
  for (const auto& [name, content] : files) write_file(output.path() / name, content);
  output.commit();
  return manifest.id;
}

}  // namespace noria
