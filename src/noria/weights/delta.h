#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "noria/weights/safetensors.h"
#include "noria/weights/tiles.h"

namespace noria {

inline constexpr std::string_view kDeltaFormat = "noria-delta";
inline constexpr std::uint32_t kDeltaFormatVersion = 2;

struct DeltaHeader {
  Hash layout_hash;
  Hash base_hash;
  Hash result_hash;
  std::uint64_t tensors = 0;
  std::uint64_t elements = 0;
  std::uint64_t changed = 0;
  std::uint32_t format_version = kDeltaFormatVersion;

  double density() const { return elements == 0 ? 0 : static_cast<double>(changed) / elements; }
};

// What a delta holds for one chunk.
struct ChunkCode {
  std::uint32_t changed_words = 0;
  Bytes payload;
};

// The changes from one set of weights to another, in the format of docs/delta-format.md. Copies share the file.
class Delta {
 public:
  // Gives the old content of the block that starts `offset` bytes into a chunk and is as long as `scratch`: either
  // where it lies, or written to `scratch`. Many threads call it.
  using OldContent = std::function<Bytes(std::size_t chunk, std::size_t offset, MutableBytes scratch)>;

  // Checks the whole file. Throws Corrupt, or BadInput for another format or a newer one.
  explicit Delta(Safetensors file);
  // The result lies in a scratch file.
  static Delta encode(const OldContent& old_content, const Tiles& now);
  // Throws BadInput if the layouts differ.
  static Delta between(const Weights& before, const Weights& after);

  const DeltaHeader& header() const { return header_; }
  const std::vector<ChunkCode>& chunks() const { return chunks_; }
  Bytes bytes() const { return file_.bytes(); }
  const std::string& origin() const { return file_.origin(); }
  // Throws BadInput unless the delta was made for weights with this layout.
  void check_fits(const Tiles& tiles) const;
  void check_fits(const Weights& weights) const { check_fits(Tiles(weights)); }

 private:
  Safetensors file_;
  DeltaHeader header_;
  std::vector<ChunkCode> chunks_;
};

}  // namespace noria
