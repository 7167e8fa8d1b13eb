#include <simdjson.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/weights/safetensors.h"

namespace noria {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used in place, and are stored little-endian");

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

struct HeaderEntry {
  TensorSpec spec;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// The helpers throw Corrupt or simdjson_error, and Safetensors::parse adds the file's name.
HeaderEntry parse_entry(std::string_view name, simdjson::dom::object fields) {
  HeaderEntry entry;
  entry.spec.name = name;
  const std::string_view dtype = fields["dtype"];
  const std::optional<Dtype> known = parse_dtype(dtype);
  if (!known) throw Corrupt("tensor {} has the unknown dtype {}", name, dtype);
  entry.spec.dtype = *known;
  for (const std::int64_t extent : simdjson::dom::array(fields["shape"])) entry.spec.shape.push_back(extent);
  const simdjson::dom::array offsets = fields["data_offsets"];
  entry.begin = offsets.at(0);
  entry.end = offsets.at(1);
  if (offsets.size() != 2 || entry.end < entry.begin || entry.spec.byte_size() != entry.end - entry.begin) {
    throw Corrupt("tensor {} is {}, which does not fit bytes {} to {}", name, entry.spec.describe(), entry.begin,
                  entry.end);
  }
  return entry;
}

std::vector<HeaderEntry> parse_header(std::string_view text, Metadata& metadata) {
  if (!text.starts_with('{')) throw Corrupt("its header is not a JSON object");
  // Unlike a tree of maps, simdjson keeps repeated keys, which the format forbids.
  simdjson::dom::parser parser;
  const simdjson::padded_string padded(text);
  std::vector<HeaderEntry> entries;
  for (const auto [name, value] : simdjson::dom::object(parser.parse(padded))) {
    if (name != "__metadata__") {
      entries.push_back(parse_entry(name, value));
    } else if (!value.is_null()) {
      for (const auto [key, field] : simdjson::dom::object(value)) {
        if (!metadata.emplace(key, std::string_view(field)).second) throw Corrupt("metadata {} appears twice", key);
      }
    }
  }
  return entries;
}

std::vector<TensorView> place(std::vector<HeaderEntry> entries, Bytes data) {
  std::ranges::sort(entries, {}, [](const HeaderEntry& entry) { return std::pair(entry.begin, entry.end); });
  std::uint64_t end = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.begin != end) throw Corrupt("tensor {} starts at byte {}, not at {}", entry.spec.name, entry.begin, end);
    end = entry.end;
  }
  if (end > data.size()) throw Corrupt("it is cut short, with {} of {} bytes of tensor data", data.size(), end);
  if (end < data.size()) throw Corrupt("it has {} bytes after its last tensor", data.size() - end);
  std::vector<TensorView> tensors;
  tensors.reserve(entries.size());
  for (HeaderEntry& entry : entries) {
    tensors.push_back({std::move(entry.spec), data.subspan(entry.begin, entry.end - entry.begin)});
  }
  return sorted_by_name(tensors);
}

Bytes find_header(Bytes file) {
  std::uint64_t size = 0;
  if (file.size() < sizeof size) throw Corrupt("it is cut short, with only {} bytes", file.size());
  if (text_of(file).starts_with("version https://git-lfs")) throw Corrupt("it is a Git LFS pointer, not the weights");
  std::memcpy(&size, file.data(), sizeof size);
  const Bytes rest = file.subspan(sizeof size);
  if (size > kMaxHeaderBytes)
    throw Corrupt("it claims a header of {} bytes, and the limit is {}", size, kMaxHeaderBytes);
  if (size > rest.size()) throw Corrupt("it is cut short, with {} of {} bytes of its header", rest.size(), size);
  return rest.first(size);
}

}  // namespace

Safetensors Safetensors::open(const std::filesystem::path& path) {
  Mapping<Bytes> mapping = map_file(path);
  return parse(mapping.bytes, path.string(), std::move(mapping.owner));
}

Safetensors Safetensors::parse(Bytes bytes, std::string origin, std::shared_ptr<const void> owner) {
  Safetensors file;
  try {
    const Bytes header = find_header(bytes);
    file.tensors_ =
        place(parse_header(text_of(header), file.metadata_), bytes.subspan(sizeof(std::uint64_t) + header.size()));
  } catch (const simdjson::simdjson_error& error) {
    throw Corrupt("{} is not a valid safetensors file: its header is malformed ({})", origin, error.what());
  } catch (const Error& error) {
    throw Corrupt("{} is not a valid safetensors file: {}", origin, error.what());
  }
  file.owner_ = std::move(owner);
  file.bytes_ = bytes;
  file.origin_ = std::move(origin);
  return file;
}

}  // namespace noria
