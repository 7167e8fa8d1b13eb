#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "noria/weights/safetensors.h"
#include "noria/weights/weights.h"

namespace noria {

// A delta in either of TRL's formats: NAME.indices with NAME.values, or NAME.idx with NAME.val. Neither says which
// weights it was made from, except that the files written here carry both hashes in metadata that TRL ignores.
class TrlDelta {
 public:
  static bool recognises(const Safetensors& file);
  // Throws Corrupt, or BadInput for an anchor or an encoding that is not supported.
  explicit TrlDelta(Safetensors file);
  // Writes the first format. Throws BadInput for a change that it cannot hold.
  static void write(const Weights& before, const Weights& after, const ByteSink& sink);

  // "trl" or "trl-idx".
  std::string_view format() const { return format_; }
  std::uint64_t changed() const;
  // These are absent if the writer left them out.
  std::optional<std::uint64_t> elements() const;
  std::optional<Hash> base_hash() const;
  std::optional<Hash> result_hash() const;

  // Throws BadInput unless every change lies in a tensor of its dtype.
  void check_fits(const Weights& weights) const;
  // Gives the sink the new content of a chunk of weights that fit, and returns its hash.
  Hash replay_chunk(const Weights& start, std::size_t chunk, const ByteSink& sink) const;

 private:
  struct Changes {
    std::vector<std::uint64_t> positions;
    Dtype dtype{};
    Bytes values;
  };

  std::string_view field(std::string_view key) const;

  Safetensors file_;
  std::string_view format_;
  std::map<std::string, Changes> tensors_;
};

}  // namespace noria
