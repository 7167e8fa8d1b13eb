#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "noria/base/types.h"
#include "noria/weights/hash.h"

// The records and keys of a bucket, as docs/bucket-format.md specifies them.
namespace noria {

inline constexpr Version kMaxVersion = 9'999'999'999;
inline constexpr const char* kRunKey = "run.json";
inline constexpr const char* kManifestFolder = "manifests";
inline constexpr const char* kObjectFolder = "objects";
inline constexpr const char* kDeltaFile = "delta.safetensors";
// The format of a sharded run's manifests and layouts. Unsharded ones keep the first, which older readers know.
inline constexpr std::uint64_t kShardedFormat = 2;
// Of trainer ranks, and of serving workers.
inline constexpr std::uint32_t kMostShards = 1 << 16;
inline constexpr std::size_t kMostSections = 100'000;

enum class ManifestKind {
  kBase,     // The model that the run starts from, which is not in the bucket.
  kAdapter,  // A PEFT folder.
  kDelta,    // The changes since the parent.
  kAnchor,   // A whole checkpoint.
};

std::string_view kind_name(ManifestKind kind);

struct VersionId {
  Version version = 0;
  std::string name;
  // Absent in runs that publish adapters.
  std::optional<Hash> weights_hash;

  // The part of the name that all of one publisher's versions share.
  std::string publisher_tag() const { return name.substr(name.find('-') + 1); }
  bool operator==(const VersionId&) const = default;
};

struct ObjectRef {
  std::string file;
  std::uint64_t size = 0;
  Hash hash;
  bool operator==(const ObjectRef&) const = default;
};

// What serving worker `index` of `parts` holds. Every worker holds the share of which there is one.
struct Share {
  std::uint32_t parts = 1;
  std::uint32_t index = 0;
  auto operator<=>(const Share&) const = default;
};

// The bytes in a trainer rank's object that are for one share.
struct Section {
  std::uint32_t rank = 0;
  Share share;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  // Of the weights that it gives.
  Hash hash;
  bool operator==(const Section&) const = default;
};

// One way to obtain a version. A version with both a delta and an anchor has two manifests.
struct Manifest {
  std::string run_id;
  ManifestKind kind{};
  VersionId id;
  std::optional<VersionId> parent;
  std::string base_model;
  // Tensors in the base model's files that are no part of the run's weights, such as a tied lm_head.
  std::vector<std::string> omitted_tensors;
  std::vector<ObjectRef> objects;
  // The optimizer steps that led to these weights, if the publisher knows of steps.
  std::optional<std::int64_t> step{};
  // These are a sharded version's. The sections are ordered by rank and share.
  std::optional<Hash> layout{};
  std::vector<Section> sections{};
  // The rank, if this is only the receipt for its part.
  std::optional<std::uint32_t> part{};

  // An anchor with a parent only repeats a version that a delta has already published.
  bool is_extra_anchor() const { return kind == ManifestKind::kAnchor && parent; }
  std::string key() const;
  std::string key_of(const ObjectRef& object) const;
  std::string part_key(std::uint32_t rank) const;
  std::string receipt_key(std::uint32_t rank) const;
  std::uint64_t object_bytes() const;
  std::string serialize() const;
  // Throws Corrupt, or BadInput for a newer format. `origin` names the text in messages.
  static Manifest parse(std::string_view text, const std::string& origin);
  bool operator==(const Manifest&) const = default;
};

std::string version_name(Version version, const std::string& publisher_tag);
std::string part_file(std::uint32_t rank);
std::string manifest_key(Version version, bool extra_anchor = false);
// The version that a manifest's or an object's key belongs to. Empty for a foreign key.
std::optional<Version> version_of_key(std::string_view key);

// The content of kRunKey, with which a run claims a bucket.
std::string serialize_claim(const std::string& run_id);
std::string parse_claim(std::string_view text, const std::string& origin);

}  // namespace noria
