#include "noria/sync/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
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

// A sharded version's manifest is long, and so has no spaces.
std::string with_checksum(std::string text, bool is_sharded, std::string_view from, std::string_view to) {
  const std::string_view key = is_sharded ? R"("checksum":")" : R"("checksum": ")";
  const std::size_t place = text.find(fmt::format("{}{}\"", key, from));
  if (place == std::string::npos) return text;
  return text.replace(place + key.size(), from.size(), to);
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

std::vector<Section> read_sections(const json& list) {
  std::vector<Section> sections;
  for (const json& entry : list.get_ref<const json::array_t&>()) {
    Section section;
    section.rank = read_count(entry, "rank", kMostShards - 1);
    section.share.parts = read_count(entry, "parts", kMostShards);
    section.share.index = read_count(entry, "index", kMostShards);
    section.size = read_count(entry, "size", record::kMostObjectBytes);
    section.hash = read_hash(entry.at("hash"));
    if (!sections.empty()) {
      const Section& before = sections.back();
      if (std::pair(before.rank, before.share) >= std::pair(section.rank, section.share)) {
        throw Corrupt("its sections are out of order");
      }
      if (before.rank == section.rank) section.offset = before.offset + before.size;
    }
    if (sections.size() == kMostSections) throw Corrupt("it has over {} sections", kMostSections);
    sections.push_back(section);
  }
  return sections;
}

json write_sections(const std::vector<Section>& sections) {
  json list = json::array();
  for (const auto& [rank, share, offset, size, hash] : sections) {
    list.push_back(
        {{"rank", rank}, {"parts", share.parts}, {"index", share.index}, {"size", size}, {"hash", hash.hex()}});
  }
  return list;
}

// Each rank's sections must fill its object.
void check_sections(const Manifest& manifest) {
  std::map<std::string, std::uint64_t> unfilled;
  for (const ObjectRef& object : manifest.objects) unfilled[object.file] = object.size;
  for (const Section& section : manifest.sections) unfilled[part_file(section.rank)] -= section.size;
  for (const Section& section : manifest.sections) {
    if (unfilled[part_file(section.rank)] != 0 || manifest.part.value_or(section.rank) != section.rank) {
      throw Corrupt("the sections of rank {} do not fit its object", section.rank);
    }
  }
}

void check_consistent(const Manifest& manifest) {
  std::set<std::string> files;
  for (const ObjectRef& object : manifest.objects) {
    if (!files.insert(object.file).second) throw Corrupt("it lists {} twice", object.file);
  }
  if (manifest.parent && manifest.parent->version >= manifest.id.version) throw Corrupt("its parent is not older");
  const bool hashed = manifest.id.weights_hash.has_value();
  const bool is_sharded = manifest.layout.has_value();
  check_sections(manifest);
  const bool fits = [&] {
    if (is_sharded && !hashed) return false;
    switch (manifest.kind) {
      case ManifestKind::kBase:
        return files.empty() && manifest.id.version == 0;
      case ManifestKind::kAdapter:
        return !files.empty() && !hashed;
      case ManifestKind::kDelta:
        return (is_sharded || files.size() == 1) && hashed && manifest.parent && manifest.parent->weights_hash;
      case ManifestKind::kAnchor:
        return (is_sharded || files.contains(std::string(kWeightsFile))) && hashed;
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
  if (record.at("format_version") == kShardedFormat) {
    manifest.layout = read_hash(record.at("layout"));
    manifest.sections = read_sections(record.at("sections"));
    if (record.contains("part")) manifest.part = read_count(record, "part", kMostShards - 1);
  }
  check_consistent(manifest);
  return manifest;
}

}  // namespace

std::string_view kind_name(ManifestKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

std::string version_name(Version version, const std::string& publisher_tag) {
  return fmt::format("v{}-{}", version, publisher_tag);
}

std::string part_file(std::uint32_t rank) { return fmt::format("part-{:05}.bin", rank); }

std::string manifest_key(Version version, bool extra_anchor) {
  return fmt::format("{}/{:010}{}.json", kManifestFolder, version, extra_anchor ? ".anchor" : "");
}

std::string Manifest::key() const { return manifest_key(id.version, is_extra_anchor()); }

std::string Manifest::key_of(const ObjectRef& object) const {
  return fmt::format("{}/{}/{}/{}", kObjectFolder, id.name, kind_name(kind), object.file);
}

std::string Manifest::part_key(std::uint32_t rank) const { return key_of({part_file(rank), 0, {}}); }

std::string Manifest::receipt_key(std::uint32_t rank) const {
  return key_of({fmt::format("part-{:05}.json", rank), 0, {}});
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
  if (layout) {
    record["format_version"] = kShardedFormat;
    record["layout"] = layout->hex();
    record["sections"] = write_sections(sections);
    if (part) record["part"] = *part;
  }
  const std::string blank = layout ? record.dump() + '\n' : record::serialize(std::move(record));
  return with_checksum(blank, layout.has_value(), kBlankChecksum, hash_bytes(bytes_of(blank)).hex());
}

Manifest Manifest::parse(std::string_view text, const std::string& origin) {
  const auto read = [&](const json& record) {
    Manifest manifest = read_manifest(record);
    const bool is_sharded = manifest.layout.has_value();
    if (is_sharded || record.contains("checksum")) {
      const Hash checksum = read_hash(record.at("checksum"));
      if (hash_bytes(bytes_of(with_checksum(std::string(text), is_sharded, checksum.hex(), kBlankChecksum))) !=
          checksum) {
        throw Corrupt("it does not match its checksum");
      }
    }
    return manifest;
  };
  return record::parse(text, origin, read, kShardedFormat);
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
