#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "noria/base/error.h"
#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"

// What the small JSON records of a bucket have in common. The readers throw Corrupt.
namespace noria::record {

using nlohmann::json;

inline constexpr std::uint64_t kFormatVersion = 1;
// Far above any real object, and low enough that sums of sizes cannot overflow.
inline constexpr std::uint64_t kMostObjectBytes = std::uint64_t{1} << 46;

inline std::uint64_t read_count(const json& object, const char* key, std::uint64_t limit) {
  const json& value = object.at(key);
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > limit) {
    throw Corrupt("its {} is not a whole number from 0 to {}", key, limit);
  }
  return value.get<std::uint64_t>();
}

inline Hash read_hash(const json& value) {
  const std::optional<Hash> hash = Hash::parse(value.get<std::string>());
  if (!hash) throw Corrupt("it has a malformed hash");
  return *hash;
}

// Names become parts of keys and paths, so none may lead out of its folder.
inline std::string read_name(const json& value) {
  auto name = value.get<std::string>();
  if (!is_plain_name(name)) throw Corrupt("'{}' is not a plain name", name);
  return name;
}

inline std::vector<ObjectRef> read_objects(const json& list) {
  std::vector<ObjectRef> objects;
  for (const json& object : list.get_ref<const json::array_t&>()) {
    objects.push_back(
        {read_name(object.at("file")), read_count(object, "size", kMostObjectBytes), read_hash(object.at("hash"))});
  }
  return objects;
}

inline json write_objects(const std::vector<ObjectRef>& objects) {
  json list = json::array();
  for (const ObjectRef& object : objects) {
    list.push_back({{"file", object.file}, {"size", object.size}, {"hash", object.hash.hex()}});
  }
  return list;
}

// Throws BadInput for a newer format. `origin` names the text in messages.
template <class Read>
auto parse(std::string_view text, const std::string& origin, const Read& read, std::uint64_t newest = kFormatVersion) {
  try {
    const json record = json::parse(text);
    const std::uint64_t format = read_count(record, "format_version", UINT32_MAX);
    if (format > newest) {
      throw BadInput("{} has format version {}, and this Noria reads up to {}; upgrade it", origin, format, newest);
    }
    return read(record);
  } catch (const json::parse_error& error) {
    // The library's message quotes the bytes, which may not be text.
    throw Corrupt("{} is cut or malformed at byte {}", origin, error.byte);
  } catch (const json::exception& error) {
    throw Corrupt("{} is malformed: {}", origin, error.what());
  } catch (const Corrupt& error) {
    throw Corrupt("{} is malformed: {}", origin, error.what());
  }
}

inline std::string serialize(json record, std::uint64_t format = kFormatVersion) {
  record["format_version"] = format;
  return record.dump(2) + '\n';
}

}  // namespace noria::record
