#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "noria/weights/tiles.h"

namespace noria {

class Delta;
struct Replay;

// New values for scattered places in live weights, verified and ready to be written.
class Patch {
 public:
  // Writes nothing.
  Patch() = default;

  // Replays the deltas on `start`, which may be `live` itself, and keeps whatever then differs from `live`. It only
  // reads the weights. Throws Corrupt unless the result has the hash `expected`.
  // The patch takes at most a tenth of the weights' size from the heap, and puts the rest in a scratch file.
  static Patch stage(const LiveWeights& live, const Weights& start, std::span<const Delta> deltas,
                     const Hash& expected);
  // The same for several sets of tiles, which do not overlap.
  static Patch stage(std::span<const Replay> replays);

  // Nobody may read the weights meanwhile. It uses all threads, and takes time in proportion to the changes.
  void commit() noexcept;
  bool committed() const { return committed_; }
  // In elements.
  std::uint64_t changed() const { return changed_; }
  // Rising positions that include every changed element of a tensor, or nothing if part of it is replaced whole.
  std::optional<std::vector<std::int64_t>> positions(const TensorSpec& tensor) const;

 private:
  struct Piece {
    const TensorView* tensor = nullptr;
    // The chunk, among the bytes of its tile.
    Strides strides;
    std::size_t offset = 0;
    std::size_t size = 0;
    // All of its bytes, or else 32 bits for each changed word: how far it is from the one before, then its
    // new value.
    Bytes content;
    std::shared_ptr<const void> owner;

    bool is_whole() const { return content.size() == size; }
  };
  class Builder;

  std::vector<Piece> pieces_;  // By tensor name.
  std::uint64_t changed_ = 0;
  bool committed_ = false;
};

}  // namespace noria
