#include "noria/weights/delta.h"

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/base/numbers.h"
#include "noria/weights/chunk_encoder.h"
#include "noria/weights/in_order.h"

namespace noria {
namespace {

constexpr std::string_view kChecksumKey = "checksum";

void put_varint(std::string& out, std::size_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

// No number in the index exceeds kChunkBytes.
std::uint32_t take_varint(Bytes& in) {
  std::uint32_t value = 0;
  for (unsigned shift = 0; shift < 28 && !in.empty(); shift += 7) {
    const auto byte = std::to_integer<std::uint32_t>(in[0]);
    in = in.subspan(1);
    value |= (byte & 0x7f) << shift;
    if (byte < 0x80) return value;
  }
  throw Corrupt("its index is malformed");
}

std::vector<ChunkCode> read_index(Bytes index, Bytes payload) {
  std::vector<ChunkCode> chunks;
  while (!index.empty()) {
    const std::uint32_t changed_words = take_varint(index);
    const std::uint32_t size = changed_words == 0 ? 0 : take_varint(index);
    if (size > payload.size()) throw Corrupt("its index points past its payload");
    chunks.push_back({changed_words, payload.first(size)});
    payload = payload.subspan(size);
  }
  if (!payload.empty()) throw Corrupt("its payload is longer than its index says");
  return chunks;
}

Hash checksum(const Metadata& metadata, Bytes index, Bytes payload) {
  Hasher hasher;
  for (const auto& [key, value] : metadata) {
    if (key != kChecksumKey) hasher.update(bytes_of(fmt::format("{}={}\n", key, value)));
  }
  hasher.update(index);
  hasher.update(payload);
  return hasher.finish();
}

const std::string& read_field(const Metadata& metadata, std::string_view key) {
  const auto field = metadata.find(key);
  if (field == metadata.end()) throw Corrupt("it has no {}", key);
  return field->second;
}

std::uint64_t read_count(const Metadata& metadata, std::string_view key) {
  const auto count = parse_whole<std::uint64_t>(read_field(metadata, key));
  if (!count) throw Corrupt("its {} is not a number", key);
  return *count;
}

Hash read_hash(const Metadata& metadata, std::string_view key) {
  const std::optional<Hash> hash = Hash::parse(read_field(metadata, key));
  if (!hash) throw Corrupt("its {} is not a hash", key);
  return *hash;
}

Bytes read_part(const Safetensors& file, std::string_view name) {
  const TensorView* part = file.find(name);
  if (part == nullptr || part->dtype != Dtype::kU8) throw Corrupt("it has no {}", name);
  return part->data;
}

Mapping<Bytes> write_delta(const DeltaHeader& header, Bytes index, Bytes payload) {
  Metadata metadata = {
      {"format", std::string(kDeltaFormat)},         {"format_version", std::to_string(kDeltaFormatVersion)},
      {"layout_hash", header.layout_hash.hex()},     {"base_hash", header.base_hash.hex()},
      {"result_hash", header.result_hash.hex()},     {"tensors", std::to_string(header.tensors)},
      {"elements", std::to_string(header.elements)}, {"changed", std::to_string(header.changed)}};
  metadata.emplace(kChecksumKey, checksum(metadata, index, payload).hex());
  const std::vector<TensorView> parts = {{{"index", Dtype::kU8, {std::ssize(index)}}, index},
                                         {{"payload", Dtype::kU8, {std::ssize(payload)}}, payload}};
  return spool([&](const ByteSink& sink) { write_safetensors(parts, metadata, sink); });
}

}  // namespace

Delta::Delta(Safetensors file) : file_(std::move(file)) {
  const Metadata& metadata = file_.metadata();
  if (!metadata.contains("format") || metadata.at("format") != kDeltaFormat)
    throw BadInput("{} is not a delta", origin());
  try {
    const std::uint64_t version = read_count(metadata, "format_version");
    if (version > kDeltaFormatVersion) {
      throw BadInput("{} has format version {}, and this Noria reads up to {}; upgrade it", origin(), version,
                     kDeltaFormatVersion);
    }
    const Bytes index = read_part(file_, "index");
    const Bytes payload = read_part(file_, "payload");
    header_ = {read_hash(metadata, "layout_hash"), read_hash(metadata, "base_hash"), read_hash(metadata, "result_hash"),
               read_count(metadata, "tensors"),    read_count(metadata, "elements"), read_count(metadata, "changed")};
    header_.format_version = version;
    chunks_ = read_index(index, payload);
    if (read_hash(metadata, kChecksumKey) != checksum(metadata, index, payload)) throw Corrupt("its checksum is wrong");
  } catch (const Corrupt& error) {
    throw Corrupt("the delta {} is damaged: {}", origin(), error.what());
  }
}

Delta Delta::encode(const OldContent& old_content, const Tiles& now) {
  const std::size_t count = now.parts().size();
  std::vector<Hash> old_hashes(count);
  std::vector<Hash> new_hashes(count);
  std::uint64_t changed = 0;
  std::string index;
  const auto encode_one = [&](std::size_t i) {
    std::vector<std::byte> buffer;
    return encode_chunk([&](std::size_t offset, MutableBytes scratch) { return old_content(i, offset, scratch); },
                        now.chunk(i, buffer));
  };
  const Mapping<Bytes> payload = spool([&](const ByteSink& sink) {
    produce_in_order(count, 16, encode_one, [&](std::size_t i, const EncodedChunk& chunk) {
      old_hashes[i] = chunk.old_hash;
      new_hashes[i] = chunk.new_hash;
      changed += chunk.changed_elements;
      put_varint(index, chunk.changed_words);
      if (chunk.changed_words > 0) put_varint(index, chunk.payload.size());
      sink(bytes_of(chunk.payload));
    });
  });
  const DeltaHeader header = {now.layout_hash(),
                              weights_hash(now.layout_hash(), old_hashes),
                              weights_hash(now.layout_hash(), new_hashes),
                              now.size(),
                              now.elements(),
                              changed};
  const Mapping<Bytes> file = write_delta(header, bytes_of(index), payload.bytes);
  return Delta(Safetensors::parse(file.bytes, "a new delta", file.owner));
}

Delta Delta::between(const Weights& before, const Weights& after) {
  check_same_layout(before, "the old weights", after, "the new ones");
  return encode([&](std::size_t chunk, std::size_t offset,
                    MutableBytes scratch) { return before.chunks()[chunk].data.subspan(offset, scratch.size()); },
                Tiles(after));
}

void Delta::check_fits(const Tiles& tiles) const {
  if (header_.layout_hash != tiles.layout_hash() || chunks_.size() != tiles.parts().size()) {
    throw BadInput(
        "{} is for a model with other tensor names, dtypes or shapes: {} tensors of {} elements there, {} of {} here",
        origin(), header_.tensors, header_.elements, tiles.size(), tiles.elements());
  }
}

}  // namespace noria
