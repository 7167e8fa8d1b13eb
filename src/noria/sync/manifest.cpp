#include "noria/sync/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "noria/base/error.h"
#include "noria/sync/record.h"
#include "noria/weights/checkpoint.h"

namespace noria {
namespace {

using record::json;
using record::read_count;
using record::read_hash;
using record::read_name;

constexpr std::array<std::string_view, 4> kKindNames = {"base", "adapter", "delta", "anchor"};
// What stands in the place of a manifest's checksum while that is computed.
constexpr std::string_view kBlankChecksum = "00000000000000000000000000000000";

std::string with_checksum(std::string text, std::string_view from, std::string_view to) {
  const std::string field = fmt::format(R"("checksum": "{}")", from);
  const std::size_t place = text.find(field);
  if (place == std::string::npos) return text;
  return text.replace(place, field.size(), fmt::format(R"("checksum": "{}")", to));
}

VersionId read_id(const json& object) {
  VersionId id{static_cast<Version>(read_count(object, "version", kMaxVersion)), read_name(object.at("name")), {}};
  if (!id.name.starts_with(fmt::format("v{}-", id.version))) throw Corrupt("{} is not version {}", id.name, id.version);
  if (object.contains("weights_hash")) id.weights_hash = read_hash(object.at("weights_hash"));
  return id;
}

json write_id(const VersionId& id) {
  json object = {{"version", id.version}, {"name", id.name}};
  if (id.weights_hash) object["weights_hash"] = id.weights_hash->hex();
  return object;
}

void check_consistent(const Manifest& manifest) {
  std::set<std::string> files;
  for (const ObjectRef& object : manifest.objects) {
    if (!files.insert(object.file).second) throw Corrupt("it lists {} twice", object.file);
  }
  if (manifest.parent && manifest.parent->version >= manifest.id.version) throw Corrupt("its parent is not older");
  const bool hashed = manifest.id.weights_hash.has_value();
  const bool fits = [&] {
    switch (manifest.kind) {
      case ManifestKind::kBase:
        return files.empty() && manifest.id.version == 0;
      case ManifestKind::kAdapter:
        return !files.empty() && !hashed;
      case ManifestKind::kDelta:
        return files.size() == 1 && hashed && manifest.parent && manifest.parent->weights_hash;
      case ManifestKind::kAnchor:
        return files.contains(std::string(kWeightsFile)) && hashed;
    }
    return false;
  }();
  if (!fits) throw Corrupt("its fields do not fit the kind {}", kind_name(manifest.kind));
}

Manifest read_manifest(const json& record) {
  Manifest manifest;
  manifest.run_id = record.at("run_id").get<std::string>();
  const auto kind = std::ranges::find(kKindNames, record.at("kind").get<std::string>());
  if (kind == kKindNames.end()) throw Corrupt("its kind is unknown");
  manifest.kind = static_cast<ManifestKind>(kind - kKindNames.begin());
  manifest.id = read_id(record);
  if (!record.at("parent").is_null()) manifest.parent = read_id(record.at("parent"));
  manifest.base_model = record.at("base_model").get<std::string>();
  manifest.omitted_tensors = record.value("omitted_tensors", std::vector<std::string>());
  manifest.objects = record::read_objects(record.at("objects"));
  if (record.contains("step")) manifest.step = static_cast<std::int64_t>(read_count(record, "step", INT64_MAX));
  check_consistent(manifest);
  return manifest;
}

}  // namespace

std::string_view kind_name(ManifestKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

std::string manifest_key(Version version, bool extra_anchor) {
  return fmt::format("{}/{:010}{}.json", kManifestFolder, version, extra_anchor ? ".anchor" : "");
}

std::string Manifest::key() const { return manifest_key(id.version, is_extra_anchor()); }

std::string Manifest::key_of(const ObjectRef& object) const {
  return fmt::format("{}/{}/{}/{}", kObjectFolder, id.name, kind_name(kind), object.file);
}

std::uint64_t Manifest::object_bytes() const {
  std::uint64_t total = 0;
  for (const ObjectRef& object : objects) total += object.size;
  return total;
}

std::string Manifest::serialize() const {
  json record = write_id(id);
  record["run_id"] = run_id;
  record["kind"] = kind_name(kind);
  record["parent"] = parent ? write_id(*parent) : json();
  record["base_model"] = base_model;
  if (!omitted_tensors.empty()) record["omitted_tensors"] = omitted_tensors;
  record["objects"] = record::write_objects(objects);
  if (step) record["step"] = *step;
  record["checksum"] = kBlankChecksum;
  const std::string blank = record::serialize(std::move(record));
  return with_checksum(blank, kBlankChecksum, hash_bytes(bytes_of(blank)).hex());
}

Manifest Manifest::parse(std::string_view text, const std::string& origin) {
  return record::parse(text, origin, [&](const json& record) {
    Manifest manifest = read_manifest(record);
    if (record.contains("checksum")) {
      const Hash checksum = read_hash(record.at("checksum"));
      if (hash_bytes(bytes_of(with_checksum(std::string(text), checksum.hex(), kBlankChecksum))) != checksum) {
        throw Corrupt("it does not match its checksum");
      }
    }
    return manifest;
  });
}

std::optional<Version> version_of_key(std::string_view key) {
  const bool is_manifest = key.starts_with(kManifestFolder);
  const std::string prefix = is_manifest ? fmt::format("{}/", kManifestFolder) : fmt::format("{}/v", kObjectFolder);
  if (!key.starts_with(prefix)) return std::nullopt;
  std::uint64_t version = 0;
  const char* const end = key.data() + key.size();
  const auto [stop, error] = std::from_chars(key.data() + prefix.size(), end, version);
  const std::string_view rest(stop, end);
  const bool ends_well = is_manifest ? rest == ".json" || rest == ".anchor.json" : rest.starts_with('-');
  if (error != std::errc() || version > kMaxVersion || !ends_well) return std::nullopt;
  return static_cast<Version>(version);
}

std::string serialize_claim(const std::string& run_id) { return record::serialize({{"run_id", run_id}}); }

std::string parse_claim(std::string_view text, const std::string& origin) {
  return record::parse(text, origin, [](const json& record) { return record.at("run_id").get<std::string>(); });
}

}  // namespace noria
