#include <vector>

#include "fuzzer.h"
#include "noria/weights/chunk_decoder.h"
#include "noria/weights/chunk_encoder.h"

namespace noria {
namespace {

std::vector<std::byte> decode(const Chunk& old, std::uint32_t changed_words, Bytes payload, std::uint32_t version) {
  std::vector<std::byte> result(old.data.begin(), old.data.end());
  ChunkDecoder decoder(old, changed_words, payload, version);
  ChunkDecoder::Scratch scratch;
  for (std::size_t offset = 0; offset < result.size(); offset += kBlockBytes) {
    decoder.decode(slice(MutableBytes(result), offset, kBlockBytes), scratch, result.data());
  }
  return result;
}

}  // namespace

// A delta's checksum keeps mutated payloads from the decoder, so this target goes straight to it. The input is a dtype,
// a count of changes, and bytes that are both the old words and the payload. What they decode to must then round-trip.
void fuzz(Bytes input) {
  if (input.size() < 8) return;
  const auto dtype = static_cast<Dtype>(load_word<std::uint16_t>(input, 0) % (static_cast<int>(Dtype::kU64) + 1));
  const Chunk old = {0, 0, dtype, input.last(input.size() / 8 * 8)};
  const std::uint32_t version = 1 + input.size() % kDeltaFormatVersion;
  const std::vector<std::byte> changed = decode(old, load_word<std::uint16_t>(input, 1), input.subspan(4), version);
  const EncodedChunk encoded =
      encode_chunk([&](std::size_t offset, MutableBytes scratch) { return old.data.subspan(offset, scratch.size()); },
                   {0, 0, dtype, changed});
  require(decode(old, encoded.changed_words, bytes_of(encoded.payload), kDeltaFormatVersion) == changed);
  require(encoded.old_hash == hash_bytes(old.data) && encoded.new_hash == hash_bytes(changed));
}

}  // namespace noria
